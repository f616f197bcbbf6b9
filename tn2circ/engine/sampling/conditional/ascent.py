"""The upward pass. Tensors are (fold, row or 1, ...), with like regions folded together."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tn2circ.engine.sampling.conditional.tree import Tree
from tn2circ.engine.sampling.observations import Observations
from tn2circ.limits import chunks
from tn2circ.scaled import UnitScaled
from tn2circ.scaled.floats import LN2, scale

_CACHED_ENTRIES = 2**17  # of the scaled weights that are folded together


class Message(NamedTuple):
    """A region's units, divided by `2**exponent`.

    If all rows observe the region it has `values` of size 1 or 0. Otherwise it has a `gram`
    with a unit diagonal, or neither if that is the identity.
    """

    exponent: Tensor
    gram: Tensor | None = None
    values: Tensor | None = None


class Messages:
    """The message `of` each region, for some rows; if it `forgets`, within one block at a time."""

    def __init__(self, tree: Tree, given: Observations, forgets: bool) -> None:
        self.tree, self.given = tree, given
        self.of: dict[int, Message] = {}
        self._blocks, self._block = tree.blocks if forgets else {}, list[int]()
        remaining = set(range(len(tree.regions)))
        for root, under in self._blocks.items():
            self.enter(root)
            self._ascend([root])
            remaining -= {root, *under}
        self._ascend(remaining)

    def enter(self, number: int) -> None:
        """Make sure that the messages under a region are there."""
        if (under := self._blocks.get(number, self._block)) is not self._block:
            for forgotten in self._block:
                del self.of[forgotten]
            self._block = under
            self._ascend(under)

    def factors(self, number: int) -> list[Message]:
        """Return the messages of a region's children, or of a leaf's terms."""
        return [self.of[k] for k in self.tree.regions[number].children] or [self._leaf(number)]

    def _ascend(self, numbers: Iterable[int]) -> None:
        tree, levels = self.tree, defaultdict(list)
        for number in sorted(numbers):
            levels[tree.heights[number]].append(number)
        for height in sorted(levels):
            groups = defaultdict(list)
            for number in levels[height]:
                factors, region = self.factors(number), tree.regions[number]
                shapes = tuple(
                    [None if t is None else t.shape for factor in factors for t in factor]
                )
                key = (region.is_hadamard, region.num_units, tree.weights[number] is None, shapes)
                groups[key].append((number, factors))
            for group in groups.values():
                region, rows = tree.regions[group[0][0]], len(self.given.x)
                size = (
                    rows
                    * region.num_terms
                    * max(region.num_units, region.is_hadamard * region.num_terms)
                )
                for part in chunks(len(group), 64 * size, max(1, _CACHED_ENTRIES // size)):
                    self._fold(*zip(*group[part], strict=True))

    def _fold(self, numbers: Sequence[int], factors: Sequence[list[Message]]) -> None:
        weights = [weight[None] for k in numbers if (weight := self.tree.weights[k])]
        stacked = [
            Message(*map(_cat, zip(*own, strict=True))) for own in zip(*factors, strict=True)
        ]
        weight = (weights[0] if len(weights) == 1 else UnitScaled.cat(weights)) if weights else None
        message = _send(stacked, weight, self.tree.regions[numbers[0]].is_hadamard, self.tree.dtype)
        parts = [[None] * len(numbers) if tensor is None else tensor.split(1) for tensor in message]
        self.of.update(zip(numbers, map(Message, *parts), strict=True))

    def _leaf(self, number: int) -> Message:
        region = self.tree.regions[number]
        dtype = self.tree.dtype
        is_open = self.tree.num_open[number]
        assert region.variable is not None
        if (densities := self.tree.densities.get(number)) is None:
            exponent = self.given.log_weights(region.variable, region.num_terms)[None] / (2 * LN2)
            return Message(exponent, values=None if is_open else exponent.isfinite().to(dtype))
        x = self.given.values(region.variable)[None]
        exponent = densities.log_values(x) / LN2
        if not is_open:
            return Message(exponent, values=torch.ones_like(exponent, dtype=dtype))
        units = torch.arange(region.num_terms, device=x.device)
        log_gram = densities.products(units[:, None], units)[0]
        halves, is_missing = log_gram.diagonal() / 2, x.isnan()[..., None]
        gram = (log_gram - halves - halves[:, None]).exp().where(is_missing[..., None], 1)
        return Message((halves / LN2).where(is_missing, exponent), gram.to(dtype))


def _cat(tensors: Sequence[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 or tensors[0] is None else torch.cat(list(tensors))


def _send(
    factors: list[Message], weight: UnitScaled | None, is_hadamard: bool, dtype: torch.dtype
) -> Message:
    """Return the message of regions with these factors, and weights (fold, term, out)."""
    known = [factor.values for factor in factors if factor.values is not None]
    exponent = combine([factor.exponent for factor in factors], torch.add, is_hadamard)
    if len(known) == len(factors):
        terms = UnitScaled.of(combine(known, torch.mul, is_hadamard), exponent)
        terms = terms if weight is None else terms @ weight
        return Message(terms.log_abs() / LN2, values=terms.mantissa.sgn())
    if is_hadamard and len(factors) > 1:
        gram = functools.reduce(torch.mul, [gram_of(factor, dtype) for factor in factors])
        factors, known = [Message(exponent, gram)], []
    if weight is None:
        return Message(exponent, factors[0].gram)
    tensor, exponent = scale_weight(weight[:, None], exponent)
    tensor = functools.reduce(contract_first, known, tensor)
    gram = product(apply_grams(tensor, factors[len(known) :]).mT, tensor.conj())
    sizes = gram.diagonal(dim1=2, dim2=3).real.clamp(min=0).sqrt()
    inverse = sizes.reciprocal().nan_to_num_(posinf=0.0)
    return Message(exponent + sizes.log2(), gram.mul_(inverse[..., None]).mul_(inverse[:, :, None]))


def scale_weight(
    weight: UnitScaled, inputs: Tensor, outputs: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return a weight between units with these exponents, and the outputs', given or chosen."""
    exponents = weight.exponent + inputs[..., None]
    outputs = exponents.amax(2) if outputs is None else outputs
    factor = exponents.sub_(outputs.nan_to_num(neginf=math.inf)[:, :, None]).exp2_()
    if weight.mantissa.is_complex():
        return scale(weight.mantissa.expand(factor.shape), factor), outputs
    return factor.mul_(weight.mantissa), outputs


def product(a: Tensor, b: Tensor) -> Tensor:
    """Return the product of (., ., m, k) and (., ., k, n) matrices, without repeating either."""
    if a.shape[:2] == b.shape[:2]:
        return a @ b
    return torch.einsum("sbmk,sbkn->sbmn", a, b)


def combine(
    parts: Sequence[Tensor], operation: Callable[[Tensor, Tensor], Tensor], is_hadamard: bool
) -> Tensor:
    """Return the Hadamard or Kronecker product of vectors, or the like with another operation."""
    if is_hadamard:
        return functools.reduce(operation, parts)
    return functools.reduce(lambda a, b: operation(a[..., None], b[:, :, None]).flatten(2), parts)


def outer(vectors: Tensor) -> Tensor:
    return vectors[..., None] * vectors.conj()[:, :, None]


def gram_of(message: Message, dtype: torch.dtype) -> Tensor:
    if message.values is not None:
        return outer(message.values)
    if message.gram is None:
        return torch.ones_like(message.exponent[:, :1], dtype=dtype).diag_embed()
    return message.gram


def contract_first(tensor: Tensor, values: Tensor) -> Tensor:
    """Return a (..., term, out) tensor with its first factor's values put in."""
    result = product(values[:, :, None], tensor.reshape(*tensor.shape[:2], values.shape[2], -1))
    return result.reshape(*result.shape[:2], -1, tensor.shape[3])


def apply_grams(tensor: Tensor, factors: list[Message]) -> Tensor:
    """Return a (..., term, out) tensor with its last factors multiplied by their Gram matrices."""
    (*_, num_terms, num_outputs), after = tensor.shape, tensor.shape[3]
    for factor in reversed(factors):
        width = factor.exponent.shape[2]
        if factor.gram is not None:
            parts = tensor.reshape(*tensor.shape[:2], -1, width, after).transpose(2, 3)
            tensor = (
                product(factor.gram.mT, parts.flatten(3)).unflatten(3, (-1, after)).transpose(2, 3)
            )
        after *= width
    return tensor.reshape(*tensor.shape[:2], num_terms, num_outputs)
