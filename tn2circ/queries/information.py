"""Entropies and divergences in nats: exact and differentiable, or `IntractableError`."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from tn2circ.arrays import as_finite
from tn2circ.circuit.operators import check_variables
from tn2circ.models.model import Model
from tn2circ.queries import integrals
from tn2circ.queries.integrals import Integrals, check_models

P, Q = 0, 1
_NEAR_ONE = 1e-8  # for an order this near, the limit is closer than the formula's rounding
_RATIO = "p.log_prob(x) - q.log_prob(x)"


def entropy(p: Model) -> Tensor:
    """Return the entropy -Σ p log p in nats, as a differentiable scalar.

    A deterministic p, such as a Markov chain, takes time linear in its size. Any other discrete
    p is summed as a table, if it has up to 2^20 joint states. That holds for each query here
    that needs some structure. Beyond it they raise `IntractableError`, which names the missing
    property, and the call of `estimate` to make instead.
    """
    sums = Integrals([p], _estimate("-p.log_prob(x)"))
    return sums.result(_entropy(sums))


def renyi_entropy(p: Model, alpha: float) -> Tensor:
    """Return the Rényi entropy log Σ p^alpha / (1 - alpha) over the support, or its limit at 1.

    The orders 2, 3... need a structured p, which may be continuous, and others a deterministic
    one. Order 2 of a Born machine with n sites, d states and rank r takes O(n d r^5) time.
    """
    if abs((alpha := as_finite(alpha, "alpha")) - 1) < _NEAR_ONE:
        return entropy(p)
    sums = Integrals([p], _estimate(f"({alpha - 1:g} * p.log_prob(x)).exp()", "Σ p^alpha"))
    return sums.result(sums.log_sum({P: alpha}) / (1 - alpha))


def cross_entropy(p: Model, q: Model) -> Tensor:
    """Return the cross entropy -Σ p log q, which is inf if q is 0 anywhere that p is not.

    The models have the same variables and compatible trees, and q is deterministic.
    """
    sums = Integrals([p, q], _estimate("-q.log_prob(x)"))
    return sums.result(-sums.mean_log(Q, {P: 1, Q: 0}) if sums.is_inside(P, Q) else math.inf)


def kl_divergence(p: Model, q: Model) -> Tensor:
    """Return the Kullback-Leibler divergence Σ p log(p / q).

    The models are compatible and deterministic. It is inf if q is 0 anywhere that p is not,
    however little mass is there: supports are compared without rounding.
    """
    sums = Integrals([p, q], _estimate(_RATIO))
    if not sums.is_inside(P, Q):
        return sums.result(math.inf)
    return sums.result((-_entropy(sums) - sums.mean_log(Q, {P: 1, Q: 0})).clamp(min=0))


def renyi_divergence(p: Model, q: Model, alpha: float) -> Tensor:
    """Return the Rényi divergence log Σ p^alpha q^(1 - alpha) / (alpha - 1), or its limit at 1.

    The models are compatible and q is deterministic. So is p, unless the order is 2, 3...
    Above order 1, it is inf if q is 0 anywhere that p is not.
    """
    if abs((alpha := as_finite(alpha, "alpha")) - 1) < _NEAR_ONE:
        return kl_divergence(p, q)
    sums = Integrals([p, q], _estimate(f"({alpha - 1:g} * ({_RATIO})).exp()", "the sum"))
    if (alpha > 1 and not sums.is_inside(P, Q)) or (alpha < 0 and not sums.is_inside(Q, P)):
        return sums.result(math.inf / (alpha - 1))
    divergence = sums.log_sum({P: alpha, Q: 1 - alpha}) / (alpha - 1)
    return sums.result(divergence.clamp(min=0) if alpha >= 0 else divergence)


def mutual_information(p: Model, a: Iterable[int] | int, b: Iterable[int] | int) -> Tensor:
    """Return the mutual information between two disjoint sets of variables.

    It is H(a) + H(b) - H(a, b), and each of those marginals must be deterministic or have few
    states. Two single discrete variables of any model always do.

    Args:
        a, b: a variable, or several. All others are summed out.
    """
    check_models(p)
    a, b = check_variables(p.circuit, a), check_variables(p.circuit, b)
    hint = _estimate("p.log_prob(x, in_a | in_b) - p.log_prob(x, in_a) - p.log_prob(x, in_b)")
    groups = (a, b, check_variables(p.circuit, a + b))
    first, second, both = (Integrals([p], f"{hint}, with a mask for each set", g) for g in groups)
    if both.num_states <= integrals.SMALL_TABLE:  # one table serves all three
        joint = both.log_tables[P].view(int(first.num_states), -1)
        joint = joint.nan_to_num(neginf=-1e300)  # or a state that never occurs has no gradient
        first.log_tables, second.log_tables = [joint.logsumexp(1)], [joint.logsumexp(0)]
    return both.result((-_entropy(both) + _entropy(first) + _entropy(second)).clamp(min=0))


def itakura_saito(p: Model, q: Model, *, log: bool = False) -> Tensor:
    """Return the Itakura-Saito divergence Σ (p/q - log(p/q) - 1) over the support.

    The models are compatible and deterministic. It is inf unless they have the same support.

    Args:
        log: return its logarithm, which stays in range on long chains.
    """
    term = f"((d := {_RATIO}).exp() - d - 1) / p.log_prob(x).exp()"
    sums, support = Integrals([p, q], _estimate(term)), {P: 0.0, Q: 0.0}
    if not (sums.is_inside(P, Q) and sums.is_inside(Q, P)):
        return sums.result(math.inf)
    log_count, log_ratios = sums.log_sum(support), sums.log_sum({P: 1, Q: -1})
    log_p, log_q = (sums.mean_log(k, support) for k in (P, Q))
    top = log_ratios.maximum(log_count).detach()
    count = (log_count - top).exp()
    terms = [(log_ratios - top).exp(), -count * log_p, count * log_q, -count]
    return sums.result(_difference(terms, top, len(p.circuit.scope), log))


def cauchy_schwarz(p: Model, q: Model) -> Tensor:
    """Return the Cauchy-Schwarz divergence -log(Σ pq / sqrt(Σ p² Σ q²)).

    The models are compatible, and may be continuous. It is inf if their supports are disjoint.
    """
    sums, (pp, pq, qq) = _inner_products(p, q)
    return sums.result(((pp + qq) / 2 - pq).clamp(min=0))


def squared_loss(p: Model, q: Model, *, log: bool = False) -> Tensor:
    """Return Σ (p - q)², for compatible models, which may be continuous.

    It is a difference of larger sums, and counts as 0 within their rounding.

    Args:
        log: return its logarithm, which stays in range on long chains.
    """
    sums, (pp, pq, qq) = _inner_products(p, q)
    top = pp.maximum(qq).detach()
    terms = [(pp - top).exp(), -2 * (pq - top).exp(), (qq - top).exp()]
    return sums.result(_difference(terms, top, len(p.circuit.scope), log))


def _entropy(sums: Integrals) -> Tensor:
    return (-sums.mean_log(P, {P: 1})).clamp(min=0)


def _inner_products(p: Model, q: Model) -> tuple[Integrals, tuple[Tensor, Tensor, Tensor]]:
    sums = Integrals([p, q], _estimate("q.log_prob(x).exp()", "Σ pq, and likewise Σ p² and Σ q²"))
    pq = sums.log_sum({P: 1, Q: 1})
    return sums, (sums.log_sum({P: 2}), pq, sums.log_sum({Q: 2}))


def _difference(terms: list[Tensor], log_scale: Tensor, num_variables: int, log: bool) -> Tensor:
    """Return a non-negative sum of signed terms times exp(log_scale), or its logarithm."""
    parts = torch.stack(terms)
    # Rounding is no answer: times a scale of 2^1000, it would part a model from its own copy.
    rounding = 2**-50 * (num_variables + log_scale.abs()) * parts.abs().sum()
    if (total := parts.sum()) <= rounding:
        return 0 * total.abs() - (math.inf if log else 0)
    return total.log() + log_scale if log else (total.log() + log_scale).exp()


def _estimate(function: str, what: str = "it") -> str:
    return f"`queries.estimate(p, lambda x: {function}, num_samples)` gives {what}"
