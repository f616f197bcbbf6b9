"""Curves along a chain, and along a run of training."""

from collections.abc import Sequence
from typing import Any

from tn2circ.convert import to_circuit, to_purified_train, to_tensor_train
from tn2circ.convert.sources import Source
from tn2circ.learn import History
from tn2circ.networks import PurifiedTrain, TensorRing, TensorTrain
from tn2circ.physics import entanglement_entropy
from tn2circ.plot.axes import Axes, add_to_legend, axes_of, start_at_zero, to_numpy, whole_ticks

_MAX_MARKERS = 50  # more would merge into a thick line


def ranks(source: Source, *, ax: Axes = None, label: str | None = None, **style: Any) -> Axes:
    """Draw the rank of each bond of a chain, against the number of sites on its left.

    Args:
        source: a train, ring or purified train. Any other is converted to a train, exactly,
            or to a purified train if it has hidden legs or several outputs.
        label: its entry in the legend.
        style: options of `Axes.plot`, such as `color`.
    """
    if not isinstance(source, TensorTrain | TensorRing | PurifiedTrain):
        circuit = to_circuit(source)
        is_mixed = circuit.num_outputs > 1 or circuit.expression.hidden
        source = to_purified_train(circuit) if is_mixed else to_tensor_train(circuit)
    ax = _along_chain(source.ranks, "rank", ax, label, style)
    whole_ticks(ax.yaxis)
    return ax


def entanglement(
    state: Source, *, alpha: float = 1.0, ax: Axes = None, label: str | None = None, **style: Any
) -> Axes:
    """Draw `physics.entanglement_entropy` of a pure state at each cut.

    Args:
        alpha: the order of a Renyi entropy. 1 is von Neumann's.
        label: its entry in the legend.
        style: options of `Axes.plot`, such as `color`.
    """
    entropies = to_numpy(entanglement_entropy(state, alpha=alpha)).tolist()
    return _along_chain(entropies, "entanglement, nats", ax, label, style)


def history(
    run: History, *, by: str = "epoch", ax: Axes = None, label: str | None = None, **style: Any
) -> Axes:
    """Draw the losses of a run of `fit`, with a star where `valid` was best.

    Args:
        run: what `fit` returned.
        by: "epoch" or "seconds", for the x axis.
        label: a name for the run in the legend, where several share the axes.
        style: options of `Axes.plot`, such as `color`.
    """
    if not isinstance(run, History):
        raise TypeError(f"`plot.history` takes what `fit` returns, not a {type(run).__name__}.")
    if by not in ("epoch", "seconds"):
        raise ValueError(f'by is {by!r}. Give "epoch" or "seconds".')
    if not len(run):
        raise ValueError("This run ended before its first epoch did. Give `fit` more time.")
    ax, name = axes_of(ax), "" if label is None else f"{label}, "
    places = [0, *(range(1, len(run) + 1) if by == "epoch" else run.seconds)]
    train = _line(ax, places[1:], run.train, style)
    entries = [(train, f"{name}train")]
    if run.valid:
        valid = _line(ax, places[1:], run.valid, style, color=train.get_color())
        valid.set(linestyle="--", markerfacecolor="none")
        entries.append((valid, f"{name}valid"))
        ax.plot(places[run.best_epoch], run.best_valid, "*", color=train.get_color(), markersize=11)
    ax.set(xlabel=by, ylabel="loss, nats per row")
    if by == "epoch":
        whole_ticks(ax.xaxis)
    add_to_legend(ax, entries)
    return ax


def _along_chain(
    values: Sequence[float], name: str, ax: Axes, label: str | None, style: dict[str, Any]
) -> Axes:
    if not values:
        raise ValueError("This chain has one site, so it has no bond to draw. Give two or more.")
    ax = axes_of(ax)
    line = _line(ax, range(1, len(values) + 1), values, style)
    ax.set(xlabel="sites left of the cut", ylabel=name)
    start_at_zero(ax, line)
    whole_ticks(ax.xaxis)
    add_to_legend(ax, [(line, label)])
    return ax


def _line(
    ax: Axes, x: Sequence[float], y: Sequence[float], style: dict[str, Any], color: Any = None
) -> Any:
    (line,) = ax.plot(x, y, marker="o" if len(x) <= _MAX_MARKERS else "", markersize=3, color=color)
    line.set(**style)
    return line
