"""Facts that follow from a circuit's zeros, which outlast training."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from tn2circ.engine.store import Snapshot, Storage
from tn2circ.graph.expressions import Expression
from tn2circ.graph.nodes import (
    Add,
    Einsum,
    Graph,
    Identity,
    Ones,
    Power,
    Scale,
    Weight,
    has_variables,
)
from tn2circ.graph.powers import SignedPower


def zeros_of(snapshot: Snapshot) -> list[Tensor]:
    """Return where the weights of each store are 0."""
    return snapshot.memo(zeros_of, lambda: [weights == 0 for weights in snapshot.weights])


def has_zeros(snapshot: Snapshot, zeros: list[Tensor]) -> bool:
    pairs = zip(zeros_of(snapshot), zeros, strict=True)
    return all(a is b or torch.equal(a, b.to(a.device)) for a, b in pairs)


def prove(
    key: Hashable, expression: Expression, storage: Storage, test: Callable[[Snapshot], bool]
) -> bool:
    """Return a test that depends only on which of a graph's constants are 0.

    It runs on the CPU, and again only once those zeros may have changed.
    """
    snapshot = storage.snapshot()

    def look_up() -> bool:
        if _may_cancel(expression, snapshot):
            return test(on_cpu(storage))
        latest = expression.memo((prove, key), list[tuple[list[Tensor], bool]])
        for zeros, result in list(latest):
            if has_zeros(snapshot, zeros):
                return result
        latest[:] = [(zeros_of(snapshot), result := test(on_cpu(storage)))]
        return result

    return snapshot.memo((prove, key), look_up, expression)


def on_cpu(storage: Storage) -> Snapshot:
    """Return a snapshot for work that branches at each layer, where a GPU would only wait."""
    if (snapshot := storage.snapshot()).device.type == "cpu":
        return snapshot
    return Storage(storage.stores).snapshot([flat.detach().cpu() for flat in storage.flats])


def _may_cancel(expression: Expression, snapshot: Snapshot) -> bool:
    """Return whether a constant can become 0, or cease to be, while the weights' zeros stay."""
    always, if_signed = expression.memo(_risks, lambda: _risks(expression.graph))
    is_signed = (weights.is_complex() or (weights < 0).any() for weights in snapshot.weights)
    return always or (if_signed and any(is_signed))


def _risks(graph: Graph) -> tuple[bool, bool]:
    """Return whether a constant has zeros of its own, and whether one sums weights with signs."""
    has_signs, kinds = list[bool](), set[tuple[type, bool]]()
    for (op, inputs, _), varies in zip(graph, has_variables(graph), strict=True):
        kind, below = type(op), any([has_signs[k] for k in inputs])
        has_signs.append(kind is Weight or (below and kind is not Power))
        if not varies and kind not in (Weight, Ones, Identity, Scale, Power, SignedPower):
            kinds.add((kind, has_signs[-1]))
    return any(kind not in (Einsum, Add) for kind, _ in kinds), any(sign for _, sign in kinds)
