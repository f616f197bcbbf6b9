"""Binomial distributions."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from tn2circ.arrays import ArrayLike, as_count, check_axes
from tn2circ.layers import Array
from tn2circ.leaves.base import Leaf, Start
from tn2circ.leaves.table import Formula, FormulaLeaf


@dataclass(frozen=True)
class Binomials(Formula):
    name = "Binomial"
    num_parameters = 1

    def log_table(self, parameters: Sequence[Tensor]) -> Tensor:
        (logits,) = parameters
        hits = torch.arange(self.num_states, dtype=logits.dtype, device=logits.device)[:, None]
        misses = hits.flip(0)
        log_ways = (hits + misses + 1).lgamma() - (hits + 1).lgamma() - (misses + 1).lgamma()
        return log_ways + hits * logsigmoid(logits) + misses * logsigmoid(-logits)

    def leaf(self, variable: int, arrays: Sequence[Tensor]) -> Leaf:
        return Binomial(variable, self.num_states, logits=arrays[0])


class Binomial(FormulaLeaf, name="binomial"):
    """The number of successes in `num_states - 1` trials, with one chance for each unit.

    Give `probs` or `logits`, of shape (unit,). The logits are the parameters, so that no
    optimiser can make a chance invalid.
    """

    def __init__(
        self, variable: int, num_states: int, probs: ArrayLike = None, *, logits: ArrayLike = None
    ) -> None:
        if (probs is None) == (logits is None):
            raise TypeError("A Binomial takes either `probs` or `logits`. Give one of them.")
        array = Array.of(logits if probs is None else probs, f"The Binomial of variable {variable}")
        check_axes(array.values, array.name, "unit")
        if array.values.is_complex():
            raise TypeError(f"{array.name} is complex. Put phases in the weights above.")
        if probs is not None:
            for value in array.values[(array.values <= 0) | (array.values >= 1)][:1].tolist():
                raise ValueError(
                    f"{array.name} has the chance {value}. Keep it between 0 and 1, and use a "
                    "Table for a certain outcome."
                )
            array = array._replace(values=array.values.logit())
        self.parameters = (array,)
        self.family = Binomials(len(array.values), as_count(num_states, "num_states"))
        super().__init__(variable, len(array.values))

    @classmethod
    def random(cls, variable: int, start: Start) -> tuple[Leaf, None, None]:
        chances = 0.05 + 0.9 * start.spread(start.num_units)
        return cls(variable, start.states_of(variable), chances), None, None
