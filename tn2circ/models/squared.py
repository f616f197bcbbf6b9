"""Squared circuits: Born machines, subtractive mixtures, sums of squares and PSD models."""

from torch import Tensor

from tn2circ.circuit import Circuit, square
from tn2circ.convert.sources import Source
from tn2circ.engine.sampling.squared import SquaredSampler
from tn2circ.models.model import Model, circuit_of
from tn2circ.scaled import UnitScaled


class Squared(Model):
    """p(x) proportional to |c(x)|^2, summed over the outputs of a structured circuit.

    Args:
        source: a circuit, whose parameters the model then shares, or anything
            that `to_circuit` takes.
    """

    _sampler = SquaredSampler

    def __init__(self, source: Source) -> None:
        circuit = circuit_of(source, Squared)
        super().__init__(circuit, square(circuit).expression)

    @property
    def mass(self) -> Circuit:
        return Circuit.derive(self._mass, [self.circuit])

    def _log_mass(self, values: UnitScaled) -> Tensor:
        if values.shape[1] == 1:
            return 2 * values.log_abs()[:, 0]
        return (values * values.conj()).sum(1).log_abs()


BornMachine = Squared
