"""Which candidates should be measured next?"""

from importlib import import_module, util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fisheral.api import *  # noqa: F403
else:
    # Loaded on first use, so that the command line can start without JAX.

    def __getattr__(name: str) -> object:
        if name.isidentifier() and util.find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        if name == "__all__" or name in __getattr__("__all__"):
            return globals().setdefault(name, getattr(import_module("fisheral.api"), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
