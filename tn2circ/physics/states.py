"""A state as the physics functions see it: a circuit, with operators stored beside its weights."""

import collections
import copy
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tn2circ.arrays import common_dtype
from tn2circ.circuit import Circuit
from tn2circ.circuit.operators import check_square, check_variables
from tn2circ.convert.sources import HasCircuit, Source, to_circuit
from tn2circ.engine.store import Block, Storage, Store
from tn2circ.engine.terms import contract
from tn2circ.errors import format_variables
from tn2circ.graph.expressions import Base, Expression
from tn2circ.graph.nodes import Node, Weight
from tn2circ.models import Squared
from tn2circ.models.masses import Masses, checked_total
from tn2circ.scaled import UnitScaled

T = TypeVar("T")
Place = tuple[int, int, int, int]  # an array's group, its index there, its rows and its columns

FEWER = "Ask for fewer sites."

_MAX_QUERIES = 16  # of one kind on one state, whose plans are kept
_MAX_NETWORKS = 4  # whose structures, and so plans, are kept


class State:
    """A structured circuit, read as an amplitude.

    Attributes:
        num_states: for each site in order, its number of states, or 0 if it is continuous.
    """

    def __init__(self, source: Source) -> None:
        if isinstance(source, HasCircuit) and not isinstance(source, Squared):
            raise TypeError(
                f"A {type(source).__name__} model has probabilities, but no amplitudes. Pass a "
                "network, a circuit or a `Squared` model, or `p.circuit` if that is the amplitude."
            )
        circuit = to_circuit(source)
        if not isinstance(source, Circuit | Squared):
            # A network is converted anew for each call, but one of the same shape shares its plans.
            expression, layout = circuit.expression, [s.blocks for s in circuit.storage.stores]
            circuit.expression = _known(tuple(expression.graph), *layout).setdefault(0, expression)
            circuit.requires_grad_(False)
        if not circuit.scope:
            raise ValueError("This circuit has no variables left, so it is no state of any site.")
        self.circuit, self.expression = check_square(circuit), circuit.expression
        self.num_states = self.expression.num_states

    @property
    def is_pure(self) -> bool:
        return self.expression.num_outputs == 1 and not self.expression.hidden

    @property
    def has_gradient(self) -> bool:
        flats = self.circuit.storage.flats
        return torch.is_grad_enabled() and any([flat.requires_grad for flat in flats])

    def check_pure(self, what: str, remedy: str) -> None:
        if not self.is_pure:
            raise ValueError(
                f"{what} needs a pure state, but this one is mixed: it has "
                f"{self.expression.num_outputs} outputs and {len(self.expression.hidden)} hidden "
                f"legs, which are traced out. {remedy}"
            )

    def sites(self, sites: Iterable[int] | int | None = None) -> list[int]:
        """Return some distinct, discrete sites, or all."""
        chosen = list(self.num_states) if sites is None else check_variables(self.circuit, sites)
        if continuous := [site for site in chosen if not self.num_states[site]]:
            raise ValueError(
                f"This needs discrete sites, but {format_variables(continuous)} are continuous. "
                "Choose among the others, or use the queries of `Squared(state)`."
            )
        return chosen

    def positions(self, sites: Iterable[int]) -> list[int]:
        """Return how many sites come before each of these."""
        numbers = {site: position for position, site in enumerate(self.num_states)}
        return [numbers[site] for site in sites]

    def prepared(self, build: Callable[..., T], *arguments: Hashable) -> T:
        """Return `build(expression, *arguments)`, which is kept for the latest arguments."""
        make = functools.partial(build, self.expression)
        cached = self.expression.memo(build, lambda: functools.lru_cache(_MAX_QUERIES)(make))
        return cached(*arguments)

    def with_arrays(self, arrays: Sequence[Tensor]) -> tuple[Storage, tuple[Place, ...]]:
        """Return the state's storage with some arrays in it too, and their places."""
        first, *others = self.circuit.storage.stores
        store = _Extended(first, arrays)
        return Storage([store, *others]), store.places

    def pinned(self) -> "State":
        """Return the state with today's parameters, which `functional_call` is about to undo."""
        state = copy.copy(self)
        state.circuit = Circuit.derive(self.expression, [self.circuit])
        state.circuit.storage = Storage([_Extended(s, []) for s in self.circuit.storage.stores])
        return state

    def norm(self) -> UnitScaled:
        """Return <psi|psi> without `log_scale`, which must not be 0."""
        return checked_norm(Masses(self.circuit, is_squared=True).total())

    def average(
        self, expression: Expression, storage: Storage, norm: UnitScaled | None = None
    ) -> Tensor:
        """Return the outputs of a graph without variables over <psi|psi>, in double precision."""
        norm = self.norm() if norm is None else norm
        return ratio(contract(expression, storage, norm.exponent.item()), norm)


def divide(values: UnitScaled, total: UnitScaled) -> UnitScaled:
    return UnitScaled(values.mantissa / total.mantissa, values.exponent - total.exponent)


def ratio(values: UnitScaled, total: UnitScaled) -> Tensor:
    return (quotient := divide(values, total)).to_tensor(quotient.mantissa.dtype)


def at_most_one(logs: Tensor) -> Tensor:
    """Return logarithms without the rounding that takes them above 0, but with their gradients."""
    return logs - logs.detach().clamp(min=0)


def dtype_of(storage: Storage) -> torch.dtype:
    return common_dtype(flat.dtype for flat in storage.flats)


def weight_at(place: Place) -> Node:
    group, index, rows, columns = place
    return Node(Weight(0, group, 0, rows, columns), (), index)


def constant(graph: Sequence[Node]) -> Expression:
    return Base(graph, {})


def checked_norm(norm: UnitScaled) -> UnitScaled:
    """Return <psi|psi> as a real number, if it is positive."""
    mass = norm.mantissa.real
    checked_total(mass.detach().clamp(min=0).log())
    return UnitScaled(mass, norm.exponent)


@functools.lru_cache(_MAX_NETWORKS)
def _known(*structure: Hashable) -> dict[int, Any]:
    return {}


class _Extended(Store):
    """A store, and some arrays after its weights. Gradients flow back to both.

    In one flat tensor, a train and the tables on its leaves still reach the chain kernels.
    """

    def __init__(self, store: Store, arrays: Sequence[Tensor]) -> None:
        nn.Module.__init__(self)
        groups: dict[tuple[int, int], dict[int, Tensor]] = collections.defaultdict(dict)
        for array in arrays:  # one that several sites share is stored once
            groups[math.prod(array.shape[:-1]), array.shape[-1]][id(array)] = array
        parts = [store.weights.abs() if store.reads_abs else store.weights]
        blocks, offset, places = list(store.blocks), len(store.weights), dict[int, Place]()
        for shape, members in groups.items():
            places |= {key: (len(blocks), index, *shape) for index, key in enumerate(members)}
            blocks.append(Block(0, offset, (len(members), *shape)))
            offset += len(members) * math.prod(shape)
            parts += [array.reshape(-1) for array in members.values()]
        dtype = common_dtype(part.dtype for part in parts)
        self.weights = torch.cat([part.to(dtype) for part in parts])  # type: ignore[assignment]
        self.leaf_parameters, self.blocks = store.leaf_parameters, tuple(blocks)
        self.log_scale, self.reads_abs = store.log_scale, False
        self.places = tuple([places[id(array)] for array in arrays])
