"""A circuit as it was built, taken apart into arrays and nodes, and checked when put together."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from tn2circ.arrays import DTYPES, as_count
from tn2circ.circuit import Circuit
from tn2circ.engine.store import Storage, Store
from tn2circ.graph.expressions import Base
from tn2circ.graph.lowering import Group, declare
from tn2circ.graph.nodes import FIRST_HIDDEN, Add, Density, Einsum, Node, OneHot, Tabulated, Weight
from tn2circ.layers import Array
from tn2circ.leaves.table import Formula
from tn2circ.limits import check_size
from tn2circ.scaled import Labels

Stacks = Sequence[tuple[bool, Tensor]]  # whether they are weights, and matrices (matrix, in, out)

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}


def take_apart(circuit: Circuit) -> list[Any]:
    """Return the arguments of `put_together`."""
    store, stacks = circuit.store, []
    for flat, offset, shape in store.blocks:
        stack = store.flats[flat].detach()[offset : offset + math.prod(shape)].view(shape)
        stacks.append((not flat, stack.real if flat else stack))
    frozen = [name for name, parameter in store.named_parameters() if not parameter.requires_grad]
    dtype = str(circuit.dtype).removeprefix("torch.")
    return [circuit.expression.graph, stacks, dtype, store.log_scale, store.reads_abs, frozen]


def put_together(
    nodes: Sequence[tuple[Any, ...]],
    stacks: Stacks,
    dtype: str,
    log_scale: float,
    reads_abs: bool,
    frozen: Sequence[str],
) -> Circuit:
    graph, circuit = [Node(*node) for node in nodes], Circuit.__new__(Circuit)
    nn.Module.__init__(circuit)
    circuit.store = _store(stacks, dtype, log_scale)
    circuit.store.reads_abs = reads_abs
    for name, parameter in circuit.store.named_parameters():
        parameter.requires_grad_(name not in frozen)
    circuit.expression = Base(graph, _check_graph(graph, stacks))
    circuit.storage = Storage([circuit.store])
    return circuit


def einsum(
    inputs: tuple[Labels, ...], output: Labels, sizes: Labels, conjugated: tuple[bool, ...]
) -> Einsum:
    places = [*inputs, output]
    counts = Counter(label for labels in places for label in labels)
    if (
        not inputs
        or counts.keys() != set(range(len(sizes)))
        or min(counts.values(), default=2) < 2
        or any(len(set(labels)) < len(labels) for labels in places)
    ):
        raise ValueError("Each label needs a size and two places, and may be in each only once.")
    for labels in places:
        check_size("One layer", [as_count(sizes[k], "A size") for k in labels], 4)
    return Einsum(inputs, output, sizes, conjugated)


def _store(stacks: Stacks, name: str, log_scale: float) -> Store:
    if (dtype := _DTYPES.get(name)) is None:
        raise ValueError(f"Its dtype is none of {', '.join(_DTYPES)}.")
    groups = []
    for number, (is_weight, stack) in enumerate(stacks):
        if stack.ndim != 3 or stack.dtype != (dtype if is_weight else dtype.to_real()):
            raise ValueError(f"Stack {number} is {stack.dtype} of shape {tuple(stack.shape)}.")
        groups.append(Group(is_weight, list(stack), [Array(stack, stack, f"Stack {number}")]))
    store = Store(groups, log_scale)
    store.weights.data = store.weights.data.to(dtype)  # there may be none to tell it
    return store


def _check_graph(graph: list[Node], stacks: Stacks) -> dict[int, int]:
    """Raise unless the engine can run this graph, and return its variables' numbers of states."""
    num_states: dict[int, int] = {}
    for number, node in enumerate(graph):
        if not all([0 <= k < number for k in node.inputs]):
            raise ValueError(f"Node {number} has an input that does not come before it.")
        if not _fits(node, [graph[k].op for k in node.inputs], stacks):
            raise ValueError(f"Node {number} does not fit its inputs, or its index {node.index}.")
        if node.variable is not None:
            declare(num_states, node.index, node.op.num_units if type(node.op) is OneHot else 0)
    used = {k for node in graph for k in node.inputs}
    if len(used) != len(graph) - 1 or isinstance(graph[-1].op, Weight | Tabulated):
        raise ValueError("Its nodes do not all lead to one output.")
    hidden = sorted((k for k in num_states if k < 0), reverse=True)
    if hidden != list(range(FIRST_HIDDEN, FIRST_HIDDEN - len(hidden), -1)):
        raise ValueError(f"Its hidden legs are not numbered from {FIRST_HIDDEN} down.")
    check_size("One row of this circuit", [max(0, 0, *num_states) + 1], 64)
    check_size("One layer", [max(node.op.num_units for node in graph)], 4)
    return num_states


def _fits(node: Node, inputs: list[Any], stacks: Stacks) -> bool:
    op, widths = node.op, [part.num_units for part in inputs]
    if isinstance(op, Weight):
        if inputs or not 0 <= op.group < len(stacks):
            return False
        count, *shape = stacks[op.group][1].shape
        rows, columns = reversed(shape) if op.transposed else shape
        return (
            0 <= node.index < count
            and 0 <= op.start < op.stop <= rows
            and op.num_columns == columns
        )
    if isinstance(op, OneHot):
        return not inputs and op.num_units > 0
    if not (node.index >= 0 if isinstance(op, Density) else node.index == -1):
        return False
    are_parameters = [type(part) is Weight and not stacks[part.group][0] for part in inputs]
    if isinstance(op, Einsum):
        wanted = [math.prod([op.sizes[k] for k in labels]) for labels in op.inputs]
        flagged = {type(part) for part in itertools.compress(inputs, op.conjugated)}
        is_whole = widths == wanted and len(op.conjugated) == len(inputs)
        return is_whole and flagged <= {Weight} and not any(are_parameters)
    if isinstance(op, Add):
        return set(widths) == {op.num_units} and all([type(part) is Einsum for part in inputs])
    family = op.families[0] if isinstance(op, Density) else op.family
    return (
        isinstance(family, Formula) == isinstance(op, Tabulated)
        and len(inputs) == family.num_parameters
        and all(are_parameters)
        and all([part.num_units == part.num_columns for part in inputs])
        and widths[:1] in ([], [family.num_units])
        and set(widths) <= {1, family.num_units}  # the units may share any but the first
    )
