"""The obvious way to compute everything. It shares no code with the engine."""

import functools
import itertools
import math

import numpy as np
import torch
from scipy import interpolate, stats

from tn2circ.layers import Hadamard, Kronecker, Sum
from tn2circ.leaves import Binomial, Fourier, Gaussian, Indicator, Polynomial, Spline, Table

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


def wide(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def all_rows(shape):
    return torch.tensor(list(itertools.product(*map(range, shape))))


def naive_values(layer, x, memo=None):
    """Return a layer's units at rows x, as (row, unit), with every product written out."""
    memo = {} if memo is None else memo
    if layer in memo:
        return memo[layer]
    inputs = [naive_values(part, x, memo) for part in layer.inputs]
    match layer:
        case Indicator():
            value = torch.eye(layer.num_units).double()[x[:, layer.variable].long()]
        case Table():
            value = wide(layer.values.values)[x[:, layer.variable].long()]
        case Binomial():
            chances = wide(layer.parameters[0].values).sigmoid()
            hits = x[:, layer.variable, None]
            value = torch.from_numpy(stats.binom.pmf(hits, layer.family.num_states - 1, chances))
        case Spline() | Fourier() | Polynomial():
            value = torch.from_numpy(naive_basis(layer, x[:, layer.variable].double().numpy()))
            if layer.values:
                value = (value[..., None] * wide(layer.values.values)).sum(1)
        case Gaussian():
            normal = torch.distributions.Normal(*(wide(p.values) for p in layer.parameters))
            value = normal.log_prob(x[:, layer.variable, None].double()).exp()
        case Hadamard():
            value = math.prod(inputs)
        case Kronecker():
            value = functools.reduce(lambda a, b: (a[:, :, None] * b[:, None]).flatten(1), inputs)
        case Sum():
            value = (torch.cat(inputs, 1)[:, None] * wide(layer.weight.values)).sum(2)
    memo[layer] = value
    return value


def naive_basis(leaf, x):
    family, (low, high) = leaf.family, leaf.family.domain
    count, t = family.num_units, ((x - low) / (high - low)).clip(0, 1)
    if isinstance(leaf, Spline):
        knots = np.pad(np.linspace(0, 1, count - family.degree + 1), family.degree, "edge")
        values = interpolate.BSpline.design_matrix(t, knots, family.degree).toarray()
    elif isinstance(leaf, Polynomial):
        values = np.polynomial.legendre.legvander(2 * t - 1, count - 1)
    else:
        angle = 2 * np.pi * family.num_periods * t
        waves = [wave(k * angle) for k in range(1, count + 1) for wave in (np.cos, np.sin)]
        values = np.stack(([1 + 0 * t] * family.has_constant + waves)[:count], 1)
    return values * ((low <= x) & (x <= high))[:, None]


def naive_train(cores):
    tensor = functools.reduce(lambda a, b: torch.tensordot(a, b, 1), map(wide, cores))
    return tensor[0, ..., 0]


def naive_cp(factors, weights):
    operands = [part for k, f in enumerate(factors, 1) for part in (wide(f), [k, 0])]
    return torch.einsum(wide(weights), [0], *operands, list(range(1, len(factors) + 1)))


def naive_tucker(core, factors, modes):
    tensor = wide(core)
    for mode, factor in zip(modes, factors, strict=True):
        tensor = torch.tensordot(wide(factor), tensor, ([1], [mode])).movedim(0, mode)
    return tensor


def naive_psd(matrix, anchors, lengthscale, x):
    kernel = (-((x[:, None] - anchors.double()) / lengthscale).square().sum(2) / 2).exp()
    return ((kernel.to(wide(matrix).dtype) @ wide(matrix)) * kernel).sum(1).real


def naive_square_train(cores):
    """Return the cores of |psi|^2 by explicit Kronecker products."""
    return [
        torch.stack([torch.kron(m.contiguous(), m.conj().contiguous()) for m in c.unbind(1)], 1)
        for c in cores
    ]


def random_cores(shape, ranks, dtype=torch.float64):
    ranks = [1, *([ranks] * (len(shape) - 1) if isinstance(ranks, int) else ranks), 1]
    shapes = zip(ranks, shape, ranks[1:], strict=False)
    return [torch.randn(*sizes, dtype=dtype) / math.sqrt(sizes[0]) for sizes in shapes]


def assert_near(actual, expected, dtype=torch.float64):
    """Compare to the rounding of `dtype`, relative to the largest expected entry."""
    expected = torch.as_tensor(expected, dtype=None if torch.is_tensor(expected) else torch.float64)
    assert actual.shape == expected.shape
    tolerance = 2e-5 if dtype.to_real() == torch.float32 else 1e-11
    if expected.numel():
        error = (wide(actual.detach().cpu()) - wide(expected.cpu())).abs().max()
        assert error <= tolerance * expected.cpu().abs().max()


def assert_fits(samples, joint, level=1e-4):
    """Fail unless samples pass a chi-squared test against a table of probabilities."""
    index = functools.reduce(
        lambda total, k: total * joint.shape[k] + samples[:, k], range(joint.ndim), 0
    )
    counts = torch.bincount(index.cpu(), minlength=joint.numel()).double()
    expected = joint.flatten().double() / joint.sum() * len(samples)
    assert counts[expected == 0].sum() == 0
    is_rare = expected < 10
    counts, expected = (
        torch.cat([t[~is_rare], t[is_rare].sum()[None]]) for t in (counts, expected)
    )
    statistic = ((counts - expected).square() / expected.clamp(min=10)).sum()
    assert stats.chi2.sf(statistic.item(), len(counts) - 1) > level


def has_right_gradients(function, inputs, atol):
    """Return `gradcheck` of a function whose inputs and result may be on any device."""

    def on_cpu(*copies):
        return function(*(c.to(t.device) for c, t in zip(copies, inputs, strict=True))).cpu()

    copies = [tensor.detach().cpu().requires_grad_() for tensor in inputs]
    return torch.autograd.gradcheck(on_cpu, copies, fast_mode=True, atol=atol, rtol=1e-5)
