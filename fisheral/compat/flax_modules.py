"""Recognise Flax modules without importing Flax, and switch the layers inside a Linen module."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeGuard

if TYPE_CHECKING:
    from flax import linen, nnx


def is_linen(model: object) -> TypeGuard["linen.Module"]:
    """Whether `model` is a Linen module. If the user has not imported Linen, it cannot be one."""
    return "flax.linen" in sys.modules and isinstance(model, sys.modules["flax.linen"].Module)


def is_nnx(model: object) -> TypeGuard["nnx.Module"]:
    """Whether `model` is an NNX module."""
    return "flax.nnx" in sys.modules and isinstance(model, sys.modules["flax.nnx"].Module)


def linen_layers_in_mode(training: bool) -> AbstractContextManager[None]:
    """Return a context in which Linen's dropout and batch norm layers train only if `training`.

    This is for layers that no argument reaches, such as those in a `Sequential`. A layer keeps its
    mode if its caller passes one, or if it was built switched off.

    Linen refuses a mode that is given both as a field and as an argument. The field of the frozen
    layer is therefore overwritten for the duration of its call.
    """
    from flax import linen

    def intercept(method: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
        layer = context.module
        name = "deterministic" if isinstance(layer, linen.Dropout) else "use_running_average"
        if (
            not isinstance(layer, linen.Dropout | linen.BatchNorm)
            or context.method_name != "__call__"
            or len(arguments) > 1
            or options.get(name) is not None
            or (original := getattr(layer, name))
        ):
            return method(*arguments, **options)
        object.__setattr__(layer, name, not training)
        try:
            return method(*arguments, **options)
        finally:
            object.__setattr__(layer, name, original)

    return linen.intercept_methods(intercept)
