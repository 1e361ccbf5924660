"""A pytree of parameters as one vector, and the names of its entries."""

import difflib
import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Number
from typing import Any

import jax
import numpy as np

from fisheral.arrays import Array, PyTree, namespace
from fisheral.compat import is_traced
from fisheral.errors import InputError
from fisheral.messages import listing


@dataclass(frozen=True)
class Layout:
    """Where each parameter lies in the flat vector. `frozen` entries are not estimated."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    frozen: tuple[int, ...] = ()

    @classmethod
    def of(cls, params: PyTree) -> tuple["Layout", Array]:
        """The layout of `params`, and their vector. A list of numbers is an array."""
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
        return [0, *np.cumsum([math.prod(shape) for shape in self.shapes]).tolist()]

    @cached_property
    def free(self) -> np.ndarray:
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

    def tree(self, vector: Array) -> PyTree:
        """The pytree with these values."""
        spans = zip(self.offsets, self.offsets[1:], self.shapes, strict=False)
        return self.structure.unflatten(
            [vector[a:b].reshape(shape) if shape else vector[a] for a, b, shape in spans]
        )

    def trees(self, vectors: Array) -> PyTree:
        """`tree` for many vectors, which become each leaf's first axis."""
        spans = zip(self.offsets, self.offsets[1:], self.shapes, strict=False)
        return self.structure.unflatten([vectors[:, a:b].reshape(-1, *s) * 1 for a, b, s in spans])

    def merge(self, values: Array, free: Array) -> PyTree:
        """The pytree of `values` with `free` in its free entries.

        A leaf that is wholly frozen never touches `free`, so no derivative by it is computed.
        """
        cuts, leaves = np.searchsorted(self.free, self.offsets), []
        for i, shape in enumerate(self.shapes):
            leaf, moving = (
                values[self.offsets[i] : self.offsets[i + 1]],
                free[cuts[i] : cuts[i + 1]],
            )
            if len(moving) == len(leaf):
                leaf = moving
            elif len(moving):
                leaf = leaf.at[self.free[cuts[i] : cuts[i + 1]] - self.offsets[i]].set(moving)
            leaves.append(leaf.reshape(shape))
        return self.structure.unflatten(leaves)

    def with_frozen(self, free_values: Array) -> Array:
        """Values of the free entries, along the first axis, with zeros put in for the frozen."""
        if not self.frozen:
            return free_values
        xp = namespace(free_values)
        source = np.full(self.offsets[-1], len(self.free))
        source[self.free] = np.arange(len(self.free))
        return xp.concatenate([free_values, xp.zeros_like(free_values[:1])])[source]

    def find(self, name: Any, argument: str) -> np.ndarray:
        """The entries that a name or path covers, in the shape they have in the pytree.

        A list of names gives their entries in one vector.
        """
        if isinstance(name, list):
            return np.concatenate(
                [self.find(one, argument).ravel() for one in name] or [np.empty(0, int)]
            )
        wanted, found = _tokens(name), []
        for path, shape, offset in zip(self.paths, self.shapes, self.offsets, strict=False):
            own = _tokens(path)
            entries = np.arange(offset, offset + math.prod(shape)).reshape(shape)
            if path == name:
                return entries
            if own[: len(wanted)] == wanted:
                found.append(entries)
            elif wanted[: len(own)] == own and _is_index(wanted[len(own) :], shape):
                found.append(entries[tuple(int(token) for token in wanted[len(own) :])])
        if not found:
            raise InputError(self._unknown(name, argument))
        return (
            np.asarray(found[0])
            if len(found) == 1
            else np.concatenate([part.ravel() for part in found])
        )

    def has(self, name: Any) -> bool:
        try:
            self.find(name, "")
        except InputError:
            return False
        return True

    def spans_a_dict(self, entries: np.ndarray) -> bool:
        """Whether these entries lie under several keys of a dict, which JAX orders by alphabet."""
        tree = self.structure.unflatten(range(len(self.shapes)))
        leaves = np.searchsorted(self.offsets, entries.ravel(), "right") - 1
        keys = defaultdict(set)
        for path, leaf in jax.tree.leaves_with_path(tree):
            for depth, key in enumerate(path if leaf in leaves else ()):
                if isinstance(getattr(key, "key", None), str):
                    keys[path[:depth]].add(key)
        return any(len(siblings) > 1 for siblings in keys.values())

    def freeze(self, names: Any) -> "Layout":
        """With the named parameters held at their given values."""
        layout = replace(self, frozen=tuple(np.unique(self.find(names, "frozen")).tolist()))
        if not len(layout.free):
            raise InputError("Every parameter is frozen, so there is nothing to estimate.")
        return layout

    def _unknown(self, name: Any, argument: str) -> str:
        close = difflib.get_close_matches(str(name), [*self.paths, *self.names[:1000]], n=1)
        advice = f" Did you mean {close[0]!r}?" if close else ""
        if isinstance(name, tuple):
            advice += " A tuple is one path; use a list for several parameters."
        return (
            f"{argument} {name!r} is not a parameter. The parameters are "
            f"{listing(self.names)}.{advice}"
        )


def _tokens(name: Any) -> list[str]:
    text = ".".join(map(str, name)) if isinstance(name, tuple) else str(name)
    return re.findall(r"""[^./\[\],'"\s]+""", text)


def _is_index(tokens: list[str], shape: tuple[int, ...]) -> bool:
    return len(tokens) <= len(shape) and all(
        re.fullmatch(r"-?\d+", token) and -size <= int(token) < size
        for token, size in zip(tokens, shape, strict=False)
    )


def _is_number_list(node: Any) -> bool:
    return isinstance(node, list) and all(
        isinstance(item, Number) or _is_number_list(item) for item in node
    )
