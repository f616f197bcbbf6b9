"""Monotone circuits: mixtures, hidden Markov models and non-negative factorisations."""

from tn2circ.circuit import Circuit
from tn2circ.convert.sources import Source
from tn2circ.errors import IntractableError
from tn2circ.graph.expressions import Mass
from tn2circ.models.masses import Masses
from tn2circ.models.model import Model, circuit_of
from tn2circ.models.signs import monotone_parts


class Monotone(Model):
    """p(x) proportional to c(x), for a smooth, decomposable circuit with no negative weight.

    From here on the circuit reads its weights through `abs`, so that no
    optimiser can make it negative, and zeros stay zero. Weights inside a square may have any sign.

    Args:
        source: a circuit with one output, whose parameters the model then
            shares, or anything that `to_circuit` takes.
    """

    def __init__(self, source: Source) -> None:
        circuit = circuit_of(source, Monotone)
        if fault := circuit.expression.integration_fault:
            raise IntractableError(f"Cannot normalise this circuit, because {fault}.")
        remedy = "Use `Squared` for such circuits, or pass `monotone=True` to `random_circuit`."
        for part in monotone_parts(circuit, "A Monotone model", remedy):
            part.keep_non_negative()
        # The ancestral sampler needs every term to be non-negative, which a square's are not.
        if not circuit.expression.is_mass and _has_square(circuit):
            circuit = Circuit.derive(Mass(circuit.expression), [circuit])
        super().__init__(Masses(circuit, is_squared=False))

    def as_source(self) -> Circuit:
        return self.circuit


def _has_square(circuit: Circuit) -> bool:
    return circuit.expression.is_mass or any(map(_has_square, circuit.operands))
