"""The variances of candidates' predictions, as picks shrink the covariance of the parameters."""

from dataclasses import dataclass, field
from typing import Self

from jaxtyping import Float

from fisheral.arrays import STATIC, namespace, pytree, while_loop
from fisheral.information.criteria import DCriterion
from fisheral.information.state import RunningScores
from fisheral.information.ties import first_best
from fisheral.typing import Array, Index, Mask, PerCandidate, Scalar

Whitened = Float[Array, "block candidate row dimension"]


@pytree
@dataclass(frozen=True)
class VarianceScores(RunningScores):
    """Each candidate's variance tr(ZΣZ'), where Z is the gradient of its prediction.

    A pick changes Σ by Potter's square-root update, so the variances remain sums of squares.

    Attributes:
        whitened: each candidate's rows times H, where HH' = Σ.
        outputs: how many of those rows, from the first on, are Z.
        added: how many of them, up to the last, a pick adds to the information. They may be Z too.
        is_determinant: whether ties are decided by the D-criterion's gain, log(1 + variance).
    """

    whitened: Whitened
    outputs: int = field(metadata=STATIC)
    added: int = field(metadata=STATIC)
    is_determinant: bool = field(metadata=STATIC)

    @classmethod
    def of(cls, whitened: Whitened, outputs: int, added: int, is_determinant: bool = False) -> Self:
        gradients = whitened[:, :, :outputs]
        variances = namespace(whitened).vecdot(gradients, gradients).sum(axis=(0, 2))
        return cls(variances, whitened, outputs, added, is_determinant)

    def winner(self, scores: PerCandidate) -> Index:
        return DCriterion().winner(scores, 1) if self.is_determinant else first_best(scores)

    def update(self, index: Index, sign: Scalar = 1.0, eligible: Mask | bool = True) -> Self:
        blocks, _, height, width = self.whitened.shape

        def add_row(state: tuple[Index, Whitened]) -> tuple[Index, Whitened]:
            row, whitened = state
            picked = whitened[:, index, row][:, None]
            label_std = (1 + picked @ picked.mT) ** 0.5
            products = whitened.reshape(blocks, -1, width) @ picked.mT
            change = products * (picked / label_std / (1 + label_std))
            return row + 1, whitened - change.reshape(whitened.shape)

        start: tuple[Index, Whitened] = height - self.added, self.whitened
        _, whitened = while_loop(lambda state: state[0] < height, add_row, start)
        return self.of(whitened, self.outputs, self.added, self.is_determinant)
