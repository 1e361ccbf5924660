"""A pytree of parameters as one vector, and the names of its entries."""

import difflib
import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Number
from typing import TypeVar

import jax
import numpy as np

from fisheral.arrays import namespace
from fisheral.compat import is_traced
from fisheral.errors import InputError
from fisheral.messages import listing
from fisheral.typing import Array, Float, Int, PyTree

SameArray = TypeVar("SameArray", bound=Array)
"""A NumPy or a JAX array, in a function that returns the kind that it was given."""


@dataclass(frozen=True)
class Layout:
    """Where each parameter of a pytree lies in the flat vector.

    Attributes:
        structure: the pytree's structure.
        shapes: the shape of each leaf. The vector holds the flattened leaves end to end.
        frozen: the positions in the vector that are held fixed and not estimated.
    """

    structure: jax.tree_util.PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    frozen: tuple[int, ...] = ()

    @classmethod
    def of(cls, params: PyTree) -> tuple["Layout", Float[np.ndarray, " parameter"]]:
        """Return the layout of `params` and their flat vector. A list of numbers is one array.

        The vector is in float64 on the host. Under a JAX transformation, a tracer takes its place.
        """
        leaves, structure = jax.tree.flatten(params, is_leaf=_is_number_list)
        traced = is_traced(leaves)
        xp = namespace(leaves) if traced else np
        if any(map(np.iscomplexobj, jax.tree.leaves(leaves))):
            raise InputError("The parameters must be real. Give a complex one as its two parts.")
        try:
            arrays = [
                xp.asarray(leaf) * 1.0 if traced else np.asarray(leaf, np.float64)
                for leaf in leaves
            ]
            vector = xp.concatenate([array.ravel() for array in arrays])
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The parameters must be a pytree of numbers, and not empty: {error}"
            ) from error
        return cls(structure, tuple(array.shape for array in arrays)), vector

    @cached_property
    def offsets(self) -> list[int]:
        """The position at which each leaf starts, followed by the length of the vector."""
        return [0, *np.cumsum([math.prod(shape) for shape in self.shapes]).tolist()]

    @cached_property
    def free(self) -> Int[np.ndarray, " free"]:
        """The positions of the parameters that are estimated, in increasing order."""
        return np.setdiff1d(np.arange(self.offsets[-1]), np.array(self.frozen, int))

    @cached_property
    def paths(self) -> list[str]:
        """Each leaf's name, such as `layer.kernel`."""
        tree = self.structure.unflatten(range(len(self.shapes)))
        return [
            jax.tree_util.keystr(path, simple=True, separator=".")
            for path, _ in jax.tree.leaves_with_path(tree)
        ]

    @cached_property
    def names(self) -> list[str]:
        """Each entry's name, such as `layer.kernel[0, 2]`."""
        return [
            f"{path}{list(index)}" if index else path or "parameter"
            for path, shape in zip(self.paths, self.shapes, strict=True)
            for index in np.ndindex(shape)
        ]

    def tree(self, vector: Float[Array, " parameter"]) -> PyTree:
        """Arrange a flat vector of all parameters as the user's pytree."""
        spans = zip(self.offsets, self.offsets[1:], self.shapes, strict=False)
        return self.structure.unflatten(
            [vector[a:b].reshape(shape) if shape else vector[a] for a, b, shape in spans]
        )

    def trees(self, vectors: Float[Array, "vector parameter"]) -> PyTree:
        """Arrange many flat vectors as one pytree, whose leaves have the vector as first axis."""
        spans = zip(self.offsets, self.offsets[1:], self.shapes, strict=False)
        return self.structure.unflatten([vectors[:, a:b].reshape(-1, *s) * 1 for a, b, s in spans])

    def merge(self, values: Float[Array, " parameter"], free: Float[Array, " free"]) -> PyTree:
        """Return the pytree of `values`, with its free entries replaced by `free`.

        A leaf that is wholly frozen does not depend on `free`, so autodiff computes no derivative
        with respect to it.
        """
        cuts = np.searchsorted(self.free, self.offsets)
        leaves = []
        for i, shape in enumerate(self.shapes):
            leaf = values[self.offsets[i] : self.offsets[i + 1]]
            free_part = free[cuts[i] : cuts[i + 1]]
            if len(free_part) == len(leaf):
                leaf = free_part
            elif len(free_part):
                places = self.free[cuts[i] : cuts[i + 1]] - self.offsets[i]
                leaf = jax.numpy.asarray(leaf).at[places].set(free_part)
            leaves.append(leaf.reshape(shape))
        return self.structure.unflatten(leaves)

    def with_frozen(
        self, free_values: Float[SameArray, "free ..."]
    ) -> Float[SameArray, "parameter ..."]:
        """Expand the first axis from the free parameters to all, with zeros for the frozen."""
        if not self.frozen:
            return free_values
        xp = namespace(free_values)
        source = np.full(self.offsets[-1], len(self.free))
        source[self.free] = np.arange(len(self.free))
        return xp.concatenate([free_values, xp.zeros_like(free_values[:1])])[source]

    def find(self, name: object, argument: str) -> Int[np.ndarray, "..."]:
        """Look up the positions in the flat vector that a name or path covers.

        Args:
            name: a name such as `"layer.kernel[0]"`, a path as a tuple, or a list of those.
            argument: the argument in which the user gave the name, for the error message.

        Returns:
            The positions, in the shape that they have in the pytree. A list, or a branch with
            several leaves, gives one vector.
        """
        if isinstance(name, list):
            return np.concatenate(
                [self.find(item, argument).ravel() for item in name] or [np.empty(0, int)]
            )
        wanted, matches = _tokens(name), []
        for path, shape, offset in zip(self.paths, self.shapes, self.offsets, strict=False):
            leaf_tokens = _tokens(path)
            entries = np.arange(offset, offset + math.prod(shape)).reshape(shape)
            if path == name:
                return entries
            if leaf_tokens[: len(wanted)] == wanted:
                matches.append(entries)
            elif wanted[: len(leaf_tokens)] == leaf_tokens:
                with suppress(ValueError, IndexError, OverflowError):  # The rest is no index.
                    matches.append(entries[tuple(map(int, wanted[len(leaf_tokens) :]))])
        if not matches:
            raise InputError(self._unknown_name_message(name, argument))
        return (
            np.asarray(matches[0])
            if len(matches) == 1
            else np.concatenate([part.ravel() for part in matches])
        )

    def has(self, name: object) -> bool:
        """Whether `find` knows this name."""
        try:
            self.find(name, "")
        except InputError:
            return False
        return True

    def spans_a_dict(self, entries: Int[np.ndarray, "..."]) -> bool:
        """Whether these entries lie under several keys of a dict, which JAX sorts by name."""
        tree = self.structure.unflatten(range(len(self.shapes)))
        leaves = np.searchsorted(self.offsets, entries.ravel(), "right") - 1
        branches = {
            (path[:depth], key)
            for path, leaf in jax.tree.leaves_with_path(tree)
            for depth, key in enumerate(path if leaf in leaves else ())
            if isinstance(getattr(key, "key", None), str)
        }
        return len({parent for parent, _ in branches}) < len(branches)

    def freeze(self, names: object) -> "Layout":
        """Return the layout in which the named parameters are held at their given values."""
        layout = replace(self, frozen=tuple(np.unique(self.find(names, "frozen")).tolist()))
        if not len(layout.free):
            raise InputError("Every parameter is frozen, so there is nothing to estimate.")
        return layout

    def _unknown_name_message(self, name: object, argument: str) -> str:
        close = difflib.get_close_matches(str(name), [*self.paths, *self.names[:1000]], n=1)
        advice = f" Did you mean {close[0]!r}?" if close else ""
        if isinstance(name, tuple):
            advice += " A tuple is one path; use a list for several parameters."
        return (
            f"{argument} {name!r} is not a parameter. The parameters are "
            f"{listing(self.names)}.{advice}"
        )


def _tokens(name: object) -> list[str]:
    """Split a name or a path into its keys and indices."""
    text = ".".join(map(str, name)) if isinstance(name, tuple) else str(name)
    return re.findall(r"""[^./\[\],'"\s]+""", text)


def _is_number_list(node: object) -> bool:
    return isinstance(node, list) and all(
        isinstance(item, Number) or _is_number_list(item) for item in node
    )
