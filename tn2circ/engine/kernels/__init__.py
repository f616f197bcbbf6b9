"""Fused CPU kernels for chains and large tables. Importing this package imports numba.

`walk`, `gram` and `draw` hold the compiled arithmetic. `amplitudes`, `norms` and `samples`
take torch tensors to them, and split the work over threads.
"""

from tn2circ.engine.kernels.amplitudes import add_value_gradients, values
from tn2circ.engine.kernels.norms import (
    cancellation,
    differentiate_masses,
    masses,
    precise_enough,
    state_shares,
)
from tn2circ.engine.kernels.packed import PackedChain
from tn2circ.engine.kernels.samples import draw_after, draw_isometric, draw_weighted
from tn2circ.engine.kernels.tables import table_grams

__all__ = [
    "PackedChain",
    "add_value_gradients",
    "cancellation",
    "differentiate_masses",
    "draw_after",
    "draw_isometric",
    "draw_weighted",
    "masses",
    "precise_enough",
    "state_shares",
    "table_grams",
    "values",
]
