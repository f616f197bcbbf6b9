"""Tensor networks to tensorized circuits and back, with exact and fast squared evaluation."""

import importlib
from typing import TYPE_CHECKING, Any

from tn2circ import interop, layers, leaves, trees
from tn2circ.circuit import (
    Circuit,
    add,
    conjugate,
    exp,
    integrate,
    log,
    multiply,
    power,
    quotient,
    square,
)
from tn2circ.convert import (
    canonicalize,
    compress,
    to_circuit,
    to_cp,
    to_network,
    to_psd,
    to_purified_train,
    to_tensor_ring,
    to_tensor_train,
    to_tucker,
)
from tn2circ.engine.switches import gpu_kernels
from tn2circ.errors import IntractableError, TooLargeError
from tn2circ.limits import memory_budget, memory_limit
from tn2circ.models import (
    BornMachine,
    Mixture,
    Monotone,
    Squared,
    gaussian_mixture,
    hmm,
    random_circuit,
    random_hmm,
)
from tn2circ.networks import (
    CP,
    MPS,
    PSDModel,
    PurifiedTrain,
    TensorNetwork,
    TensorRing,
    TensorTrain,
    Tucker,
)

if TYPE_CHECKING:
    from tn2circ import logic, physics, plot, queries
    from tn2circ.learn import History, fit, fit_density
    from tn2circ.storage import load, save

__version__ = "0.1.0"

__all__ = [
    "CP",
    "MPS",
    "BornMachine",
    "Circuit",
    "History",
    "IntractableError",
    "Mixture",
    "Monotone",
    "PSDModel",
    "PurifiedTrain",
    "Squared",
    "TensorNetwork",
    "TensorRing",
    "TensorTrain",
    "TooLargeError",
    "Tucker",
    "add",
    "canonicalize",
    "compress",
    "conjugate",
    "exp",
    "fit",
    "fit_density",
    "gaussian_mixture",
    "gpu_kernels",
    "hmm",
    "integrate",
    "interop",
    "layers",
    "leaves",
    "load",
    "log",
    "logic",
    "memory_budget",
    "memory_limit",
    "multiply",
    "physics",
    "plot",
    "power",
    "queries",
    "quotient",
    "random_circuit",
    "random_hmm",
    "save",
    "square",
    "to_circuit",
    "to_cp",
    "to_network",
    "to_psd",
    "to_purified_train",
    "to_tensor_ring",
    "to_tensor_train",
    "to_tucker",
    "trees",
]

# These are imported on first use, so that a small job starts sooner.
_PACKAGES = ("logic", "physics", "plot", "queries")
_HOMES = {
    "History": "learn",
    "fit": "learn",
    "fit_density": "learn",
    "load": "storage",
    "save": "storage",
}


def _load(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"tn2circ.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"tn2circ.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'tn2circ' has no attribute {name!r}")


if not TYPE_CHECKING:  # which would take any misspelt name for one of them
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
