"""TensorLy: CP, Tucker, tensor trains and rings, and TT matrices, on any of its backends."""

from typing import Any

import numpy as np

from tn2circ.convert.sources import Source, readers
from tn2circ.errors import require
from tn2circ.interop.exports import as_train, own_format, scaled_arrays
from tn2circ.limits import check_size
from tn2circ.networks import CP, TensorNetwork, TensorRing, TensorTrain, Tucker


def to_tensorly(network: Source) -> Any:
    """Return a `CPTensor`, `TuckerTensor` or `TRTensor` for such a source, and else a `TTTensor`.

    Its arrays are those of TensorLy's current backend.
    """
    tl, network = require("tensorly", "tensorly"), own_format(network)

    def convert(arrays: list[np.ndarray]) -> list[Any]:
        return [tl.tensor(array, dtype=getattr(tl, array.dtype.name)) for array in arrays]

    if isinstance(network, CP):
        weights, *factors = convert(scaled_arrays([network.weights, *network.factors]))
        return tl.cp_tensor.CPTensor((weights, factors))
    if len(network.shape) > 1:  # TensorLy has neither of these with one mode
        if isinstance(network, Tucker):
            core, *factors = convert(_complete_tucker(network))
            return tl.tucker_tensor.TuckerTensor((core, factors))
        if isinstance(network, TensorRing):
            return tl.tr_tensor.TRTensor(convert(scaled_arrays(network.cores, network.log_scale)))
    train = as_train(network)
    return tl.tt_tensor.TTTensor(convert(scaled_arrays(train.cores, train.log_scale)))


def _complete_tucker(tucker: Tucker) -> list[np.ndarray]:
    """Return the core and a factor for every mode, in order."""
    core, *given = scaled_arrays([tucker.core, *tucker.factors])
    factors = dict(zip(tucker.modes, given, strict=True))
    for mode in set(range(core.ndim)) - factors.keys():
        check_size("An identity factor", [core.shape[mode]] * 2, core.itemsize)
        factors[mode] = np.eye(core.shape[mode], dtype=core.dtype)
    return [core, *(factors[mode] for mode in range(core.ndim))]


def _read(source: Any) -> Source:
    import tensorly as tl

    if isinstance(source, tl.cp_tensor.CPTensor):  # of rank 1, it may have vectors for factors
        return CP([f if f.ndim > 1 else f[:, None] for f in source.factors], source.weights)
    if isinstance(source, tl.tucker_tensor.TuckerTensor):
        return Tucker(source.core, source.factors)
    if isinstance(source, tl.tt_tensor.TTTensor):
        return TensorTrain(source.factors)
    if isinstance(source, tl.tr_tensor.TRTensor):
        return TensorRing(source.factors)
    if isinstance(source, tl.tt_matrix.TTMatrix):  # all row axes, then all column axes
        n = len(source.factors)
        indices = [(("bond", k), k, n + k, ("bond", k + 1)) for k in range(n)]
        return TensorNetwork(source.factors, indices, range(2 * n))
    raise TypeError(
        f"Cannot convert TensorLy's {type(source).__name__}. Pass a CPTensor, TuckerTensor, "
        "TTTensor, TRTensor or TTMatrix, such as a decomposition returns."
    )


readers["tensorly"] = _read
