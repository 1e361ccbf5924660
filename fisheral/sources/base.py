"""The protocol of a source: what is known so far, and so what each candidate would add to it."""

from abc import ABC, abstractmethod
from typing import ClassVar, Self

import numpy as np

from fisheral.errors import Argument, InputError
from fisheral.sources.targets import Target
from fisheral.tables.columns import Levels
from fisheral.typing import PerRow, TableLike, TargetLike


class Source(ABC):
    """What is known so far. A source is a pytree, so it passes through `jit`, `vmap` and `scan`.

    Most sources give each candidate information rows, and derive from `dense.DenseSource`.
    """

    parametric: ClassVar[bool] = False
    """Whether its dimensions are parameters that a user knows by name."""

    @abstractmethod
    def condition(self, x: TableLike, error: PerRow = None, x_error: PerRow = None) -> Self:
        """Return the source once `x` is ordered, before any label is known."""

    @property
    def needs_errors(self) -> bool:
        """Whether the labelled rows had errors, so that candidates must have them too."""
        return False

    @property
    def block_weight(self) -> float:
        """Each block's weight in a criterion: 1 for outputs, which add, and less for draws."""
        return 1.0

    @property
    def codes(self) -> Levels:
        """Each text column's values, in the order of their codes."""
        return ()

    def require_errors(self, error: PerRow, name: str) -> None:
        """Refuse the table `name` if it has no errors although the labelled rows had some."""
        if error is None and self.needs_errors:
            raise InputError(
                f"The labelled rows had errors, so {name} needs them too. Pass ",
                Argument("error"),
                ", with 0 if it has none.",
            )

    def target(self, target: TargetLike, dtype: np.dtype | None = None) -> Target:
        """Linearize a user's target, which is a name, a list of names or a function.

        With a `dtype`, the target is computed in that precision and checked. With `None` it is
        computed by a pure function, which can be traced.
        """
        raise InputError(
            f"{type(self).__name__} has no named parameters, so it takes no target; got {target!r}."
        )

    def warnings(self) -> list[str]:
        """Reasons not to trust its forecasts, for a printed summary."""
        return []

    def check_until(self) -> None:  # noqa: B027
        """Refuse to size a batch for a standard error, if the noise is as good as unknown."""
