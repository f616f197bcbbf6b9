"""Monte Carlo estimates of expectations, with standard errors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, as_count, as_tensor
from tn2circ.engine.sampling.components import Components
from tn2circ.engine.sampling.draws import uniform
from tn2circ.engine.sampling.observations import Observations
from tn2circ.limits import chunks
from tn2circ.models.evidence import read_evidence
from tn2circ.models.masses import checked_total
from tn2circ.models.model import Model

_MIN_SAMPLES = {"sample": 2, "difference": 6}  # two for each stratum, to have a variance
_OWN_STRATUM = 4  # the samples that a component must deserve, or it shares one with others


class _Strata(NamedTuple):
    """The expectation is the sum of `weights` times the strata's own."""

    weights: Tensor
    counts: Tensor
    draw: Callable[[Tensor], Tensor]  # a row from each of these strata


@torch.no_grad()
def estimate(
    p: Model,
    f: Callable[[Tensor], ArrayLike],
    num_samples: int,
    *,
    method: str = "sample",
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Return an unbiased estimate of the mean of f under p, and its standard error, in float64.

    Args:
        f: maps float64 rows (sample, variable) to (sample,). It may be called several times.
        num_samples: the number of rows that f gets in all.
        method: "sample" averages over exact draws. "difference" writes a squared, shallow, real
            mixture of non-negative leaves as Z+ q+ - Z- q-, and draws from their components in
            proportion to their masses. It needs no CDFs, but is noisier where the two cancel.
    """
    if not isinstance(p, Model):
        raise TypeError(
            f"p is a {type(p).__name__}, not a model. Wrap it in `Squared` or `Monotone`."
        )
    if method not in _MIN_SAMPLES:
        raise ValueError(f'method is {method!r}. Choose "sample" or "difference".')
    num_samples = as_count(num_samples, "num_samples", _MIN_SAMPLES[method])
    device = p.circuit.device
    strata = (_whole if method == "sample" else _components)(p, num_samples, generator)
    tally, ends = _Tally(len(strata.counts), device), strata.counts.cumsum(0)
    for part in chunks(num_samples, 32 * p.circuit.columns.count):
        own = torch.bucketize(torch.arange(part.start, part.stop, device=device), ends, right=True)
        tally.add(own, _checked(f, strata.draw(own)))
    variances = tally.squares / (tally.counts * (tally.counts - 1))
    error = (strata.weights.square() @ variances).sqrt()
    return strata.weights @ tally.means * tally.scale, error * tally.scale


def _whole(p: Model, num_samples: int, generator: torch.Generator | None) -> _Strata:
    one = torch.ones(1, dtype=torch.float64, device=p.circuit.device)
    return _Strata(
        one, num_samples * one.long(), lambda own: p.sample(len(own), generator=generator).double()
    )


def _components(p: Model, num_samples: int, generator: torch.Generator | None) -> _Strata:
    evidence, snapshot = read_evidence(p.circuit, None, None, None), p.circuit.snapshot()
    nothing, mass = Observations(evidence.x, p.masses.pattern(evidence)), p.masses.mass
    parts = snapshot.memo(Components, lambda: Components(mass, snapshot, nothing), mass)
    checked_total(p.masses.log_total())
    shares = parts.masses.abs() / parts.masses.abs().sum()

    # Rare components share a stratum with the others of their sign, and are drawn at random.
    kept = shares.nonzero()[:, 0]
    labels = kept.where(
        shares[kept] * num_samples >= _OWN_STRATUM, (parts.masses[kept] > 0).long() - 2
    )
    labels, order = labels.sort(stable=True)
    kept, (_, strata, sizes) = kept[order], labels.unique_consecutive(True, True)
    totals = shares.new_zeros(len(sizes)).index_add_(0, strata, parts.masses[kept])
    thresholds = (parts.masses[kept] / totals[strata]).cumsum(0)  # stratum k spans k to k + 1
    last = sizes.cumsum(0) - 1
    spare = totals.abs().cumsum(0) / totals.abs().sum() * (num_samples - 2 * len(totals))
    counts = 2 + spare.round().diff(prepend=spare.new_zeros(1)).long()

    def draw(own: Tensor) -> Tensor:
        places = torch.bucketize(own + uniform(len(own), own.device, generator), thresholds)
        samples = shares.new_zeros(len(own), evidence.layout.first)
        parts.fill(samples, kept[places.clamp((last - sizes + 1)[own], last[own])], generator)
        return samples

    return _Strata(totals / totals.sum(), counts, draw)


def _checked(f: Callable[[Tensor], ArrayLike], x: Tensor) -> Tensor:
    values = as_tensor(f(x), "The result of f")
    if values.shape != x.shape[:1] or values.is_complex():
        raise ValueError(
            f"f returned {values.dtype} of shape {tuple(values.shape)} for rows of shape "
            f"{tuple(x.shape)}. Return one real number for each row."
        )
    values = values.to(x)
    for (row,) in (~values.isfinite()).nonzero()[:1].tolist():
        raise ValueError(
            f"f returned {values[row].item()} at a row that starts {x[row, :8].tolist()}, so it "
            "has no finite mean to estimate. Make it finite wherever p is positive."
        )
    return values


class _Tally:
    """Each stratum's running mean and squared deviations, in units of the largest value."""

    def __init__(self, size: int, device: torch.device) -> None:
        zeros = torch.zeros(3, size, dtype=torch.float64, device=device)
        self.counts, self.means, self.squares = zeros
        self.scale = zeros.new_full((), torch.finfo(torch.float64).tiny)

    def add(self, strata: Tensor, values: Tensor) -> None:
        scale = self.scale.maximum(values.abs().max())
        values, shrink, self.scale = values / scale, self.scale / scale, scale

        def total(terms: Tensor) -> Tensor:
            return torch.zeros_like(self.means).index_add_(0, strata, terms)

        before, old = self.counts, self.means * shrink
        self.counts = before + total(torch.ones_like(values))
        self.means = old + total(values - old[strata]) / self.counts.clamp(min=1)
        shifted = self.squares * shrink.square() + before * (old - self.means).square()
        self.squares = shifted + total((values - self.means[strata]).square())
