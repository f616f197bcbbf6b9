"""The steps that plans are made of. Each computes many nodes at once, and has an adjoint."""

from tn2circ.engine.steps.base import Folds, Piece, Run, Source, Step, Tier, Value, take
from tn2circ.engine.steps.inner import Contract, Gather, Select, Total
from tn2circ.engine.steps.leaves import Constant, Delegate, Evaluate, Indicate, Load, Weigh

__all__ = [
    "Constant",
    "Contract",
    "Delegate",
    "Evaluate",
    "Folds",
    "Gather",
    "Indicate",
    "Load",
    "Piece",
    "Run",
    "Select",
    "Source",
    "Step",
    "Tier",
    "Total",
    "Value",
    "Weigh",
    "take",
]
