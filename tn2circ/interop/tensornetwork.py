"""Google's tensornetwork: `FiniteMPS`, on its numpy and torch backends."""

from typing import Any

from tn2circ.convert import to_tensor_train
from tn2circ.convert.sources import Source, readers
from tn2circ.networks import TensorTrain
from tn2circ.scaled import share_scale

_BACKENDS = ("numpy", "pytorch")


def to_tensornetwork(network: Source, *, backend: str = "numpy") -> Any:
    """Return a `FiniteMPS` with the same amplitudes, norm and phase included.

    It is not in canonical form. Note that its `canonicalize()` rescales it to
    norm 1, unless called with `normalize=False`.

    Args:
        network: a tensor train, or anything that `to_tensor_train` takes.
        backend: "numpy" or "pytorch".
    """
    import tensornetwork

    if backend not in _BACKENDS:
        raise ValueError(f'backend is {backend!r}. Choose "numpy" or "pytorch".')
    train = network if isinstance(network, TensorTrain) else to_tensor_train(network)
    cores = [core.clone() for core in share_scale(train.cores, train.log_scale, train.dtype)]
    arrays = [core.cpu().numpy() for core in cores] if backend == "numpy" else cores
    # By default the constructor would normalise the state.
    return tensornetwork.FiniteMPS(arrays, canonicalize=False, backend=backend)


def _read(source: Any) -> TensorTrain:
    import tensornetwork

    if not isinstance(source, tensornetwork.FiniteMPS):
        raise TypeError(
            f"Cannot convert tensornetwork's {type(source).__name__}. Pass a FiniteMPS, or "
            "collect the cores yourself as TensorTrain(cores)."
        )
    return TensorTrain(source.tensors)


readers["tensornetwork"] = _read
