"""The parameters of Gaussian and binomial leaves: where they are, and their M-step.

For that step, a twin of the circuit gives each unit of such a leaf parameters of its own, and a
factor of 1. The factor's gradient is the weight of the rows that use the unit, and with it, the
gradients of the parameters give the moments of those rows.
"""

import itertools

import torch
from torch import Tensor

from tn2circ.circuit import Circuit
from tn2circ.engine.store import Storage, Store
from tn2circ.graph.expressions import Base
from tn2circ.graph.lowering import Group
from tn2circ.graph.nodes import (
    Density,
    Node,
    Operand,
    Tabulated,
    Weight,
    append,
    einsum_node,
    prune,
    rewrite,
)
from tn2circ.leaves.binomial import Binomials
from tn2circ.leaves.gaussian import Normals


class Leaves:
    """The leaves with parameters, as one list of units: the Gaussian ones, then the binomial."""

    def __init__(self, circuit: Circuit) -> None:
        graph = circuit.expression.graph
        families = {
            k: op.family if isinstance(op, Tabulated) else op.families[0]
            for k, (op, inputs, _) in enumerate(graph)
            if isinstance(op, Density | Tabulated) and inputs
        }
        is_known = all(type(family) in (Normals, Binomials) for family in families.values())
        if not (is_known and isinstance(circuit.expression, Base)):
            raise ValueError(
                'method="em" trains the parameters of Gaussian and binomial leaves, in a circuit '
                'that was built from layers. Use method="adam", or freeze `leaf_parameters`.'
            )
        self._own = circuit.store.flats[1]
        order = sorted(
            families, key=lambda k: (type(families[k]) is Binomials, families[k].num_units)
        )
        normals = [k for k in order if type(families[k]) is Normals]

        # The twin's store holds the factors, then each unit's mean or logit, then the stds.
        groups, stored, places = list[Group](), dict[tuple[int, int], Node](), []
        for role, leaves in ((-1, order), (0, order), (1, normals)):
            for units, run in itertools.groupby(leaves, lambda k: families[k].num_units):
                groups.append(Group(role < 0, [], []))
                for index, k in enumerate(run):
                    groups[-1].matrices.append(self._own.detach().real.new_ones(1, units))
                    stored[k, role] = Node(Weight(1, len(groups) - 1, 0, 1, units), (), index)
                    if role >= 0:
                        places += _places(circuit, k, role)
        self._store = Store(groups, 0.0)
        self.tensors = list(self._store.flats)

        nodes: list[Node] = []

        def untie(k: int, node: Node) -> Node:
            if k not in families:
                return node
            factor, *own = (append(nodes, stored[k, role]) for role in range(-1, len(node.inputs)))
            leaf, units = append(nodes, node._replace(inputs=tuple(own))), families[k].num_units
            labels = (0,) if isinstance(node.op, Density) else (1, 0)
            sizes = (units, node.op.num_units // units)[: len(labels)]
            operands = [Operand(leaf, labels), Operand(factor, (0,))]
            return einsum_node(operands, labels, sizes)

        expression = Base(prune(nodes, rewrite(graph, nodes, untie)), circuit.expression.num_states)
        expression.powers = (1, 1)
        self.twin = Circuit.derive(expression, [circuit])
        self.twin.storage = Storage([circuit.store, self._store])

        def by_unit(values: list[int], leaves: list[int]) -> Tensor:
            counts = [families[k].num_units for k in leaves]
            listed = [value for value, n in zip(values, counts, strict=True) for _ in range(n)]
            return torch.tensor(listed, dtype=torch.long, device=circuit.device)

        binomials = order[len(normals) :]
        self._places = torch.tensor(places, device=circuit.device)
        self._variables = by_unit([graph[k].index for k in normals], normals)
        self._widths = by_unit([families[k].num_units for k in normals], normals)
        self._trials = by_unit([families[k].num_states - 1 for k in binomials], binomials)  # type: ignore[attr-defined]

    @torch.no_grad()
    def refresh(self) -> None:
        self.tensors[1].copy_(self._own[self._places])

    def update(self, counts: Tensor, gradients: Tensor, prior: Tensor, moments: Tensor) -> None:
        """Write the best parameters for the units' counts, of which `prior` are made-up rows.

        Those have a chance of 1/2, or the variance of their column over the square of the units.
        """
        sizes = [len(self._variables), len(self._trials), len(self._variables)]
        means, logits, stds = self.tensors[1].double().split(sizes)
        by_mean, by_logit, by_std = gradients.split(sizes)
        at_means, at_logits, at_stds = self._places.split(sizes)
        (used, tried), (made_up, made_up_tries) = counts.split(sizes[:2]), prior.split(sizes[:2])
        limits, new = torch.finfo(self._own.dtype), self._own.double().clone()

        def pooled(places: Tensor, values: Tensor) -> Tensor:  # over the units that share each
            return torch.zeros_like(new).index_add_(0, places, values)[places]

        variances = stds.square()
        shifts = pooled(at_means, by_mean) / pooled(at_means, used / variances)
        shifts = shifts.nan_to_num(0, 0, 0)
        spreads = (moments[1] / moments[0]).nan_to_num()[self._variables] / self._widths.square()
        squares = variances * (used + stds * by_std - made_up) + made_up * spreads
        about_new = squares - 2 * shifts * variances * by_mean + used * shifts.square()
        # A width stops where rounding would decide it, and where the dtype cannot place a row.
        about_new = about_new.maximum(16 * limits.eps * (squares + used * variances))
        floor = (16 * limits.eps * (means + shifts).abs()).clamp(min=limits.tiny**0.25)
        widths = (pooled(at_stds, about_new) / pooled(at_stds, used)).sqrt()
        widths = widths.maximum(floor.minimum(stds.abs()))
        new[at_means], new[at_stds] = means + shifts, widths.where(widths.isfinite(), stds)

        chances = logits.sigmoid()
        hits = by_logit + self._trials * (tried * chances + made_up_tries * (0.5 - chances))
        chances = pooled(at_logits, hits) / pooled(at_logits, self._trials * tried)
        new[at_logits] = chances.logit(limits.eps).where(chances.isfinite(), logits)
        self._own.copy_(new)


def find_widths(circuit: Circuit) -> Tensor:
    """Return for each of a circuit's leaf parameters the place of its Gaussian's std, or -1."""
    widths = [-1] * len(circuit.store.flats[1])
    for k, node in enumerate(circuit.expression.graph):
        if isinstance(node.op, Density) and type(node.op.families[0]) is Normals:
            for mean, std in zip(_places(circuit, k, 0), _places(circuit, k, 1), strict=True):
                widths[mean] = widths[std] = std
    return torch.tensor(widths, device=circuit.device)


def _places(circuit: Circuit, leaf: int, role: int) -> list[int]:
    """Return where one of a leaf's parameters is stored, for each unit."""
    graph = circuit.expression.graph
    family = getattr(graph[leaf].op, "family", graph[leaf].op)
    op, _, index = graph[graph[leaf].inputs[role]]
    first = circuit.store.blocks[op.group].offset + index * op.num_columns
    return [first + unit % op.num_columns for unit in range(family.num_units)]
