"""Numbers that travel as mantissa and power of two, so that no product leaves the float range.

`RowScaled` has one exponent per row: it is fast, and knows when it may be
wrong. `UnitScaled` has one per entry, and is always right.
"""

from tn2circ.scaled.pairing import Labels, Pairing
from tn2circ.scaled.paths import contraction_path
from tn2circ.scaled.per_row import RowScaled
from tn2circ.scaled.per_unit import UnitScaled
from tn2circ.scaled.tensors import Numbers, einsum, lift, share_scale

__all__ = [
    "Labels",
    "Numbers",
    "Pairing",
    "RowScaled",
    "UnitScaled",
    "contraction_path",
    "einsum",
    "lift",
    "share_scale",
]
