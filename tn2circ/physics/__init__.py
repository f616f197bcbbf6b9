"""Observables, entanglement and measurements of a quantum state whose amplitude is a circuit.

A state is a circuit, anything that `to_circuit` takes, or a plain `Squared` model, and need not
be normalised. With several outputs or hidden legs it is mixed: they are traced out.
"""

from tn2circ.physics.entanglement import (
    entanglement_entropy,
    entanglement_spectrum,
    purity,
    reduced_density_matrix,
)
from tn2circ.physics.local import correlations, local_expectations
from tn2circ.physics.measurements import log_likelihood, measure
from tn2circ.physics.observables import energy, expectation
from tn2circ.physics.operators import pauli, pauli_bases
from tn2circ.physics.overlaps import fidelity, overlap

__all__ = [
    "correlations",
    "energy",
    "entanglement_entropy",
    "entanglement_spectrum",
    "expectation",
    "fidelity",
    "local_expectations",
    "log_likelihood",
    "measure",
    "overlap",
    "pauli",
    "pauli_bases",
    "purity",
    "reduced_density_matrix",
]
