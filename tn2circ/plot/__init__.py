"""Pictures, which need matplotlib.

Each function draws on `ax`, or else on a new pyplot figure, and returns the `Axes`.
"""

from tn2circ.plot.curves import entanglement, history, ranks
from tn2circ.plot.densities import density
from tn2circ.plot.diagrams import circuit
from tn2circ.plot.grids import samples

__all__ = ["circuit", "density", "entanglement", "history", "ranks", "samples"]
