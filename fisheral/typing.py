"""The types of arrays, with their shapes, and of the arguments that users pass.

Shapes are written as in jaxtyping, with one name for each axis. These names recur:

| axis      | runs over                                                                        |
| candidate | the rows of a pool, any of which could be measured                               |
| example   | the rows of a labelled table                                                     |
| pick      | the members of a batch                                                           |
| block     | independent copies of the information, such as a posterior's draws               |
| row       | the information rows of one label; a label with several outputs has several      |
| dimension | the columns of the information matrix, which for a fit are its free parameters   |
| target    | the quantities that a batch should estimate precisely                            |

The rest of the package takes jaxtyping's annotations from here too.
`Any` appears in this module alone, for values whose form the user chooses.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Float, Inexact, Int, PRNGKeyArray, Real, Shaped, UInt32

Array: TypeAlias = jax.Array | np.ndarray
"""A NumPy array, a JAX array or a tracer. A function that needs one kind names that kind."""

Scalar: TypeAlias = Float[Array, ""] | float
Index: TypeAlias = Int[Array, ""] | int
Flag: TypeAlias = Bool[Array, ""] | np.bool | bool

Square: TypeAlias = Float[Array, "... dimension dimension"]

Rows: TypeAlias = Float[Array, "candidate block row dimension"]
"""Information rows: labelling a candidate with the rows G adds G'G to the information matrix."""

InformationRoot: TypeAlias = Float[Array, "block dimension dimension"]
"""The upper-triangular R for which R'R is the information matrix. Variables call it `root`."""

TargetJacobian: TypeAlias = Float[Array, "block dimension target"]
"""The matrix L whose columns are the targets' gradients, so that their covariance is L'M⁻¹L."""

PerCandidate: TypeAlias = Float[Array, " candidate"]
Mask: TypeAlias = Bool[Array, " candidate"]

Positions: TypeAlias = Int[np.ndarray, " _"]
"""Places in a pool, counted from 0."""

PyTree: TypeAlias = Any
"""A user's nest of dicts, lists and arrays, such as a model's parameters or one example."""

TableLike: TypeAlias = Any
"""A user's table: an array, a pytree of arrays or a data frame. A pool may also be a file."""

PerRow: TypeAlias = Any
"""A number, an array with an entry for each row, a column's name or a function of one example."""

ModelFn: TypeAlias = Callable[..., Any]
"""A user's model: a function `f(params, x)` of one example, or a Flax module."""

Name: TypeAlias = str | int | tuple[str | int, ...]
"""A parameter's name, or its path in the pytree of parameters."""

TargetLike: TypeAlias = Name | list[Any] | Callable[[PyTree], PyTree]
"""One parameter's `Name`, a list of them, or a function of the parameters."""
