"""Samples of a squared circuit under any evidence, with discrete or continuous variables.

Gram matrices go up the tree of regions. Coming down, each child gets the state that
its parent leaves it, given the siblings already drawn and summing out the others.
That state is a vector while it is pure, and else a matrix. A draw so costs a few
evaluations of the squared circuit.

Each unit is scaled, row by row, to a mass of 1. Whatever then underflows has a
negligible probability, and exact zeros stay exact.
"""

import functools
import math
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tn2circ.engine.regions import Region, find_regions
from tn2circ.engine.sampling.continuous import Densities, invert_mixture, open_uniform
from tn2circ.engine.sampling.draws import categorical
from tn2circ.engine.sampling.observations import Observations
from tn2circ.engine.store import Snapshot
from tn2circ.engine.terms import identity
from tn2circ.graph.expressions import Marginal
from tn2circ.graph.rerooting import reroot
from tn2circ.graph.scopes import Scopes
from tn2circ.limits import check_size, chunks
from tn2circ.scaled import UnitScaled, lift
from tn2circ.scaled.floats import LN2, double, scale
from tn2circ.scaled.per_unit import finite

Visit = tuple[int, Tensor, bool]  # a region, its state, and whether its values are wanted


class _Message(NamedTuple):
    """A region's units, divided by `2**exponent`. Tensors are (1, row or 1, ...).

    If all rows observe the region it has `values` of size 1 or 0. Otherwise it has a `gram`
    with a unit diagonal, or neither if that is the identity.
    """

    exponent: Tensor
    gram: Tensor | None = None
    values: Tensor | None = None


class ConditionalSampler:
    """The regions of a circuit, arranged for one pattern of evidence."""

    def __init__(self, pattern: Marginal, snapshot: Snapshot) -> None:
        graph = reroot(pattern.operand.graph, pattern.integrated, pattern.mixed, fuses=False)
        self.dtype = double(snapshot.dtype)
        self.regions: list[Region] = []
        self.weights: list[UnitScaled | None] = []
        self.densities: dict[int, Densities] = {}
        self.num_open: list[int] = []  # how many of a region's variables some row must draw
        open_variables, has_rows, paths = (
            pattern.integrated | pattern.mixed,
            list[bool](),
            list[int](),
        )
        row_values = 0
        for number, region in enumerate(find_regions(graph, Scopes(graph), snapshot)):
            children = region.children
            if not children and not pattern.operand.num_states[region.variable]:  # type: ignore[index]
                self.densities[number] = Densities(graph, region.leaves, snapshot)
            self.num_open.append(
                sum(self.num_open[k] for k in children) + (region.variable in open_variables)
            )
            has_rows.append(
                any(has_rows[k] for k in children) or region.variable in pattern.num_states
            )
            self._add(region, snapshot)

            # What a row holds for all regions, and what a draw holds along one path.
            terms, units, is_open = region.num_terms, region.num_units, self.num_open[-1] > 0
            row_values += has_rows[-1] * units * (1 + is_open * units)
            is_mixed = sum(self.num_open[k] > 1 for k in children) > 1 or number in self.densities
            own = terms * (units if has_rows[-1] or is_mixed else 1) + units**2 * is_mixed
            own += terms**2 * (number in self.densities or (region.is_hadamard and bool(children)))
            paths.append(is_open * own + max((paths[k] for k in children), default=0))
        self._draw_bytes = 4 * paths[-1] * self.dtype.itemsize
        self._row_bytes = row_values * self.dtype.itemsize + self._draw_bytes

    def fill(self, samples: Tensor, given: Observations, generator: torch.Generator | None) -> None:
        """Complete `samples`, (draw, row, variable), by draws given each row's evidence."""
        check_size("A draw under this evidence", [self._row_bytes], 1, "Use fewer units.")
        for rows in chunks(len(given.x), self._row_bytes):
            messages = _Messages(self, given[rows])
            for draws in chunks(len(samples), self._draw_bytes * len(given.x[rows])):
                _Descent(messages, samples[draws, rows], generator).run()

    def _add(self, region: Region, snapshot: Snapshot) -> None:
        """Add a region with its observed children first and its largest last, which stays pure."""
        order = sorted(range(len(region.children)), key=lambda k: self.num_open[region.children[k]])
        weight = None if region.weight is None else lift(region.weight)
        if not region.is_hadamard:
            weight = weight or lift(identity(region.num_terms, snapshot))
            shape = [*(self.regions[k].num_units for k in region.children), region.num_units]
            weight = weight.move(lambda t: t.reshape(shape).permute(*order, -1).flatten(0, -2))
        self.regions.append(region._replace(children=tuple(region.children[k] for k in order)))
        self.weights.append(weight)


class _Messages:
    """The upward pass, for some rows."""

    def __init__(self, tree: ConditionalSampler, given: Observations) -> None:
        self.tree, self.given = tree, given
        self.of: list[_Message] = []
        self.of_leaves: dict[int, _Message] = {}  # their terms, under any weight
        for number, region in enumerate(tree.regions):
            if not region.children:
                self.of_leaves[number] = self._leaf(number, region)
            self.of.append(self._region(number, region))

    def factors(self, number: int) -> list[_Message]:
        children = self.tree.regions[number].children
        return [self.of[k] for k in children] or [self.of_leaves[number]]

    def weight(self, number: int, exponent: Tensor | None = None) -> tuple[Tensor | None, Tensor]:
        """Return a weight between scaled units, and the outputs' exponents, given or chosen."""
        parts, weight = [f.exponent for f in self.factors(number)], self.tree.weights[number]
        inputs = _combine(parts, torch.add, self.tree.regions[number].is_hadamard)
        if weight is None:
            return None, inputs
        exponents = weight.exponent + inputs[..., None]
        exponent = exponents.amax(2) if exponent is None else exponent
        shift = exponents.sub_(exponent.nan_to_num(neginf=math.inf)[:, :, None])
        return scale(weight.mantissa.expand(shift.shape), shift.exp2_()), exponent

    def _leaf(self, number: int, region: Region) -> _Message:
        assert region.variable is not None
        dtype, is_open = self.tree.dtype, self.tree.num_open[number]
        if (densities := self.tree.densities.get(number)) is None:
            exponent = self.given.log_weights(region.variable, region.num_terms)[None] / (2 * LN2)
            return _Message(exponent, values=None if is_open else exponent.isfinite().to(dtype))
        x = self.given.values(region.variable)[None]
        exponent = densities.log_values(x) / LN2
        if not is_open:
            return _Message(exponent, values=torch.ones_like(exponent, dtype=dtype))
        units = torch.arange(region.num_terms, device=x.device)
        log_gram = densities.products(units[:, None], units)[0]
        halves, is_missing = log_gram.diagonal() / 2, x.isnan()[..., None]
        gram = (log_gram - halves - halves[:, None]).exp().where(is_missing[..., None], 1)
        return _Message((halves / LN2).where(is_missing, exponent), gram.to(dtype))

    def _region(self, number: int, region: Region) -> _Message:
        factors, weight = self.factors(number), self.tree.weights[number]
        if not self.tree.num_open[number]:
            values = _combine([f.values for f in factors], torch.mul, region.is_hadamard)  # type: ignore[misc]
            exponent = _combine([f.exponent for f in factors], torch.add, region.is_hadamard)
            terms = UnitScaled.of(values, exponent)
            terms = terms if weight is None else terms @ weight[None]
            return _Message(terms.log_abs() / LN2, values=terms.mantissa.sgn())
        if region.is_hadamard and len(factors) > 1:
            gram = functools.reduce(torch.mul, [_gram(f, self.tree.dtype) for f in factors])
            factors = [_Message(factors[0].exponent, gram)]
        tensor, exponent = self.weight(number)
        if tensor is None:
            return _Message(exponent, factors[0].gram)
        for known in [factor.values for factor in factors if factor.values is not None]:
            tensor = _contract_first(tensor, known)
        open_factors = [factor for factor in factors if factor.values is None]
        gram = torch.einsum("sbto,sbtp->sbop", _apply_grams(tensor, open_factors), tensor.conj())
        sizes = gram.diagonal(dim1=2, dim2=3).real.clamp(min=0).sqrt()
        inverse = sizes.reciprocal().nan_to_num_(posinf=0.0)
        return _Message(exponent + sizes.log2(), gram * inverse[..., None] * inverse[:, :, None])


class _Descent:
    """The downward pass, which fills `samples`. Tensors are (draw or 1, row or 1, ...)."""

    def __init__(
        self, messages: _Messages, samples: Tensor, generator: torch.Generator | None
    ) -> None:
        self._messages, self._tree = messages, messages.tree
        self._samples, self._generator, self._batch = samples, generator, samples.shape[:2]

    def run(self) -> None:
        exponent = self._messages.of[-1].exponent
        masses = (2 * (exponent - exponent.amax(2, keepdim=True))).exp2()
        state = masses.to(self._tree.dtype)
        if masses.shape[2] > 1:  # an output is drawn like a variable, and forgotten
            state = self._one_hot(self._draw(masses), masses.shape[2])
        stack, values = [self._visit(len(self._tree.regions) - 1, state, False)], None
        while stack:
            try:
                stack.append(self._visit(*stack[-1].send(values)))  # type: ignore[arg-type]
                values = None
            except StopIteration as finished:
                stack.pop()
                values = finished.value

    def _visit(
        self, number: int, state: Tensor, wants_values: bool
    ) -> Generator[Visit, Tensor, Tensor | None]:
        """Draw a region's variables, and perhaps return its units' values, up to a factor."""
        region, state = self._tree.regions[number], _normalise(state)
        weight, _ = self._messages.weight(number, self._messages.of[number].exponent)
        if not region.children:
            parts = [self._draw_leaf(number, weight, state)]
        elif region.is_hadamard:
            parts = yield from self._hadamard(region, _push(weight, state), wants_values)
        else:
            assert weight is not None
            parts = yield from self._kronecker(region, weight, state, wants_values)
        if not wants_values:
            return None
        terms = _combine(parts, torch.mul, region.is_hadamard)
        return _normalise(terms if weight is None else torch.einsum("sbt,sbto->sbo", terms, weight))

    def _hadamard(
        self, region: Region, state: Tensor, wants_values: bool
    ) -> Generator[Visit, Tensor, list[Tensor]]:
        later: list[Tensor | None] = [None]  # the product of the Gram matrices after each child
        for child in region.children[:0:-1]:
            gram = (
                _gram(self._messages.of[child], state.dtype) if self._tree.num_open[child] else None
            )
            later.append(
                later[-1] if gram is None else gram if later[-1] is None else gram * later[-1]
            )
        known = state.new_ones(1, 1, region.num_terms)
        for child in region.children:
            values, others = self._messages.of[child].values, later.pop()
            if values is None:
                own = state * (known if state.ndim == 3 else _outer(known))
                if others is not None:
                    own = (_outer(own) if own.ndim == 3 else own) * others
                values = yield child, own, wants_values or others is not None
            if values is not None:
                known = _normalise(known * values)
        return [known]

    def _kronecker(
        self, region: Region, tensor: Tensor, state: Tensor, wants_values: bool
    ) -> Generator[Visit, Tensor, list[Tensor]]:
        is_pure, parts = state.ndim == 3, []
        tensor = _push(tensor, state)[..., None] if is_pure else tensor
        for position, child in enumerate(region.children):
            message, later = self._messages.of[child], region.children[position + 1 :]
            values, width = message.values, message.exponent.shape[2]
            if values is None and is_pure and not later:
                values = yield child, tensor[..., 0], wants_values
            elif values is None:
                summed = _apply_grams(tensor, [self._messages.of[k] for k in later])
                summed = summed if is_pure else torch.einsum("sbto,sbop->sbtp", summed, state)
                a, b = (t.reshape(*t.shape[:2], width, -1) for t in (summed, tensor.conj()))
                if self._tree.weights[child] is None and message.gram is None:
                    own = (
                        (a * b).sum(3).real.abs().sqrt().to(a.dtype)
                    )  # only an indicator's masses count
                else:
                    own = torch.einsum("sbit,sbjt->sbij", a, b)
                values = yield child, own, wants_values or bool(later)
            parts.append(values)
            if later:
                tensor = _contract_first(tensor, values)
        return parts

    def _draw_leaf(self, number: int, weight: Tensor | None, state: Tensor) -> Tensor:
        """Draw a variable, and return the values of its leaf's terms."""
        region, leaf = self._tree.regions[number], self._messages.of_leaves[number]
        assert region.variable is not None
        if (densities := self._tree.densities.get(number)) is None:
            if state.ndim == 3:
                masses = _push(weight, state).abs().square()
            elif weight is None:
                masses = state.diagonal(dim1=2, dim2=3).abs()
            else:  # rounding may make a mass negative, but never one that the evidence forbids
                masses = (
                    (torch.einsum("sbto,sbop->sbtp", weight, state) * weight.conj()).sum(3).abs()
                )
            states = self._draw(masses * leaf.exponent.isfinite())
            self._samples[..., region.variable] = states
            return self._one_hot(states, region.num_terms)

        state, size = _push(weight, state), region.num_terms
        assert leaf.gram is not None
        i, j = torch.triu_indices(size, size, device=state.device)
        pairs = state[..., i] * state[..., j].conj() if state.ndim == 3 else state[..., i, j]
        weights = (pairs.real * leaf.gram[..., i, j].real * (1 + (i != j))).expand(*self._batch, -1)
        x = self._messages.given.values(region.variable).expand(self._batch).clone()
        is_missing = x.isnan()
        if count := int(is_missing.sum()):
            levels = open_uniform(count, x.device, self._generator)
            x[is_missing] = invert_mixture(weights[is_missing], densities.products(i, j)[1], levels)
        self._samples[..., region.variable] = x
        logs = densities.log_values(x) - LN2 * finite(leaf.exponent)
        return (logs - logs.amax(2, keepdim=True)).exp().to(self._tree.dtype)

    def _draw(self, masses: Tensor) -> Tensor:
        return categorical(masses.expand(*self._batch, -1), self._generator)

    def _one_hot(self, states: Tensor, size: int) -> Tensor:
        zeros = states.new_zeros((*states.shape, size), dtype=self._tree.dtype)
        return zeros.scatter_(2, states[..., None], 1)


def _combine(
    parts: Sequence[Tensor], operation: Callable[[Tensor, Tensor], Tensor], is_hadamard: bool
) -> Tensor:
    """Return the Hadamard or Kronecker product of vectors, or the like with another operation."""
    if is_hadamard:
        return functools.reduce(operation, parts)
    return functools.reduce(lambda a, b: operation(a[..., None], b[:, :, None]).flatten(2), parts)


def _outer(vectors: Tensor) -> Tensor:
    return vectors[..., None] * vectors.conj()[:, :, None]


def _gram(message: _Message, dtype: torch.dtype) -> Tensor:
    if message.values is not None:
        return _outer(message.values)
    if message.gram is None:
        return torch.ones_like(message.exponent[:, :1], dtype=dtype).diag_embed()
    return message.gram


def _push(weight: Tensor | None, state: Tensor) -> Tensor:
    """Return the state of a weight's inputs, given that of its outputs."""
    if weight is None:
        return state
    if state.ndim == 3:
        return torch.einsum("sbto,sbo->sbt", weight, state)
    half = torch.einsum("sbto,sbop->sbtp", weight, state)
    return torch.einsum("sbtp,sbup->sbtu", half, weight.conj())


def _contract_first(tensor: Tensor, values: Tensor) -> Tensor:
    """Return a (..., term, out) tensor with its first factor's values put in."""
    return torch.einsum("sbi,sbito->sbto", values, tensor.unflatten(2, (values.shape[2], -1)))


def _apply_grams(tensor: Tensor, factors: list[_Message]) -> Tensor:
    """Return a (..., term, out) tensor with its last factors multiplied by their Gram matrices."""
    (*_, num_terms, num_outputs), after = tensor.shape, tensor.shape[3]
    for factor in reversed(factors):
        width = factor.exponent.shape[2]
        if factor.gram is not None:
            parts = tensor.reshape(*tensor.shape[:2], -1, width, after)
            tensor = torch.einsum("sbij,sbpiq->sbpjq", factor.gram, parts)
        after *= width
    return tensor.reshape(*tensor.shape[:2], num_terms, num_outputs)


def _normalise(tensor: Tensor) -> Tensor:
    return tensor / tensor.abs().amax(tuple(range(2, tensor.ndim)), keepdim=True)
