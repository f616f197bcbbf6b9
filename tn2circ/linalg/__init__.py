"""QR and SVD sweeps on trees of tensors, of which a train is one, at any scale.

They work in double precision, and never write to their input.
"""

from tn2circ.linalg.factors import Node
from tn2circ.linalg.interleaving import interleave, min_cuts
from tn2circ.linalg.spectra import train_spectra, tree_spectrum
from tn2circ.linalg.sweeps import canonical_form, split_dense, truncate
from tn2circ.linalg.truncation import Truncation

__all__ = [
    "Node",
    "Truncation",
    "canonical_form",
    "interleave",
    "min_cuts",
    "split_dense",
    "train_spectra",
    "tree_spectrum",
    "truncate",
]
