"""The benchmark's jobs. Each returns our call, the baseline's, and a check that they agree."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import tn2circ as t2c
from tests.benchmarks import baselines
from tests.reference import random_cores, wide
from tn2circ.layers import Hadamard, Sum
from tn2circ.leaves import Table


class Contest(NamedTuple):
    ours: Callable
    baseline: Callable
    check: Callable  # of both results; it raises if they disagree


class Job(NamedTuple):
    name: str
    target: float | None
    prepare: Callable[[Path | None], Contest]


def rows(data, count, sites, states=2):
    """Return MNIST rows if there is a data folder and they fit, else uniformly random ones."""
    if data and (sites, states) == (784, 2):
        return torch.from_numpy(np.load(data / "binarized_mnist.npz")["train"][:count]).long()
    return torch.randint(states, (count, sites))


def same_log_probs(ours, theirs):
    # A row whose amplitude nearly cancels has few right digits in either, so compare the bulk.
    errors = (ours.detach() - theirs).abs() / theirs.abs()
    assert errors.median() < 1e-5 and errors.max() < 2e-2, errors.max()


def same_mean(a, b):
    assert (a.mean() - b.mean()).abs() < 5 * ((a.var() + b.var()) / len(a)).sqrt()


def log_prob(
    data, *, rank, count, sites=784, states=2, dtype=torch.float32, ragged=False, device="cpu"
):
    ranks = torch.randint(rank // 4, rank + 1, (sites - 1,)).tolist() if ragged else rank
    cores, x = random_cores([states] * sites, ranks, dtype), rows(data, count, sites, states)
    cores, x = [core.to(device) for core in cores], x.to(device)
    model, log_z = t2c.Squared(t2c.TensorTrain(cores)), baselines.log_partition(cores)
    return Contest(
        lambda: model.log_prob(x),
        lambda: 2 * baselines.log_amplitude(cores, x) - log_z,
        same_log_probs,
    )


def log_prob_after_update(data, *, rank, count):
    cores, x = random_cores([2] * 784, rank, torch.float32), rows(data, count, 784)
    model = t2c.Squared(t2c.TensorTrain(cores))
    (weights,) = model.parameters()

    def ours():
        weights.data[: 2 * rank] *= -1  # the first core: it voids every cache, and changes no |psi|
        return model.log_prob(x)

    return Contest(
        ours,
        lambda: 2 * baselines.log_amplitude(cores, x) - baselines.log_partition(cores),
        same_log_probs,
    )


def drifting_log_prob(data, *, rank, count):
    """Diagonal cores, whose units drift apart until every row needs an exponent per unit."""
    diagonals = (torch.randn(784, 2, rank) * 1.5).exp()
    cores = list(torch.diag_embed(diagonals).transpose(1, 2))
    cores[0], cores[-1] = cores[0].sum(0, keepdim=True), cores[-1].sum(2, keepdim=True)
    model, x = t2c.Squared(t2c.TensorTrain(cores)), rows(data, count, 784)
    logs = diagonals.double().log()
    exact = (logs[:, 0].sum(0) + x.double() @ (logs[:, 1] - logs[:, 0])).logsumexp(1)
    # The baseline is only timed: with one scale a row, it gets some of these wrong.
    return Contest(
        lambda: model.circuit.slog(x)[1],
        lambda: baselines.log_amplitude(cores, x),
        lambda ours, _: same_log_probs(ours, exact),
    )


def training_contest(model, x, leaves, baseline_loss, observed=None):
    (weights,) = model.parameters()
    first = weights.data.real[:1]
    values = itertools.cycle([first.nextafter(first + 1), first.clone()])

    def ours():
        # As after an optimiser step, nothing cached is valid.
        first.copy_(next(values))
        loss = -model.log_prob(x, observed).mean()
        return loss, torch.autograd.grad(loss, weights)

    def baseline():
        loss = baseline_loss()
        return loss, torch.autograd.grad(loss, leaves)

    def check(*results):
        summaries = [(loss, sum(wide(g).norm() ** 2 for g in gs).sqrt()) for loss, gs in results]
        summaries = [[part.cpu() for part in summary] for summary in summaries]
        torch.testing.assert_close(*summaries, rtol=1e-3, atol=0)

    return Contest(ours, baseline, check)


def gradient(data, *, rank, count, sites=784, dtype=torch.float32, device="cpu"):
    train = t2c.TensorTrain.random([2] * sites, rank, dtype=dtype)
    cores = [core.to(device, copy=True).requires_grad_() for core in train.cores]
    # The amplitude of a random row can nearly cancel, and its rounding then swamps the gradient.
    x = (
        rows(data, count, sites)
        if data
        else baselines.sample(baselines.right_canonical(train.cores), count)
    )
    x = x.to(device)
    return training_contest(
        t2c.Squared(train).to(device),
        x,
        cores,
        lambda: baselines.log_partition(cores) - 2 * baselines.log_amplitude(cores, x).mean(),
    )


def samples(data, *, rank, count, sites, dtype=torch.float64, device="cpu"):
    cores = [core.to(device) for core in random_cores([2] * sites, rank, dtype)]
    model, canonical = t2c.Squared(t2c.TensorTrain(cores)), baselines.right_canonical(cores)

    return Contest(
        lambda: model.sample(count),
        lambda: baselines.sample(canonical, count),
        lambda *draws: same_mean(*(baselines.log_amplitude(cores, x) for x in draws)),
    )


def balanced_tree(units, device="cpu", levels=10, states=256):
    tables = 1 + 0.1 * torch.randn(2**levels, states, units)
    weights = [torch.rand(2**k, units, units if k else 1) / units for k in reversed(range(levels))]
    layers = list(map(Table, range(len(tables)), tables))
    for level in weights:
        layers = [Sum(w.T, Hadamard(*layers[2 * k : 2 * k + 2])) for k, w in enumerate(level)]
    model = t2c.Squared(t2c.Circuit(layers[0])).to(device)
    return model, tables.to(device), [level.to(device) for level in weights]


def tree_log_prob(data, *, units, count, device="cpu"):
    model, tables, weights = balanced_tree(units, device)
    x = rows(None, count, 1024, 256).to(device)
    log_z = baselines.tree_log_partition(tables, weights)
    return Contest(
        lambda: model.log_prob(x),
        lambda: 2 * baselines.tree_log_amplitude(tables, weights, x) - log_z,
        same_log_probs,
    )


def tree_gradient(data, *, units, count, device="cpu"):
    model, tables, weights = balanced_tree(units, device)
    x = rows(None, count, 1024, 256).to(device)
    leaves = [tensor.requires_grad_() for tensor in (tables, *weights)]

    def loss():
        log_amplitudes = baselines.tree_log_amplitude(tables, weights, x)
        return baselines.tree_log_partition(tables, weights) - 2 * log_amplitudes.mean()

    return training_contest(model, x, leaves, loss)


def mask(pattern, count, sites):
    first_half = (torch.arange(sites) < sites // 2).expand(count, -1)
    return {"first": ~first_half, "second": first_half, "random": torch.rand(count, sites) < 0.5}[
        pattern
    ]


def masked_chain(data, rank, count, missing, sites=784):
    cores = random_cores([2] * sites, rank, torch.float32)
    model = t2c.Squared(t2c.TensorTrain(cores))
    return model, cores, rows(data, count, sites), mask(missing, count, sites)


def marginal_likelihood(data, **sizes):
    model, cores, x, observed = masked_chain(data, **sizes)
    log_z = baselines.log_partition(cores)
    return Contest(
        lambda: model.log_prob(x, observed),
        lambda: baselines.log_marginal_mass(cores, x, observed) - log_z,
        same_log_probs,
    )


def marginal_gradient(data, *, rank, count, missing):
    train, x = t2c.TensorTrain.random([2] * 784, rank), rows(data, count, 784)
    cores = [core.clone().requires_grad_() for core in train.cores]
    observed = mask(missing, count, 784)

    def loss():
        return (
            baselines.log_partition(cores) - baselines.log_marginal_mass(cores, x, observed).mean()
        )

    return training_contest(t2c.Squared(train), x, cores, loss, observed)


def posteriors(data, **sizes):
    model, cores, x, observed = masked_chain(data, **sizes)
    return Contest(
        lambda: model.marginals(x, observed),
        lambda: baselines.marginals(cores, x, observed),
        partial(torch.testing.assert_close, rtol=0, atol=1e-3),
    )


def conditional_samples(data, **sizes):
    model, cores, x, observed = masked_chain(data, **sizes)
    baseline = partial(baselines.conditional_sample, cores, x, observed)
    if sizes["missing"] == "second":
        prefix = x[:, : len(cores) // 2]
        baseline = partial(baselines.complete_prefix, baselines.right_canonical(cores), prefix)

    def check(*draws):
        assert all(torch.equal(each[observed], x[observed]) for each in draws)
        same_mean(*(baselines.log_amplitude(cores, each) for each in draws))

    return Contest(lambda: model.sample((), x, observed), baseline, check)


def tree_marginal_likelihood(data, *, units, count, missing):
    (model, tables, weights), x = balanced_tree(units), rows(None, count, 1024, 256)
    log_z, observed = baselines.tree_log_partition(tables, weights), mask(missing, count, 1024)
    return Contest(
        lambda: model.log_prob(x, observed),
        lambda: baselines.tree_log_marginal_mass(tables, weights, x, observed) - log_z,
        same_log_probs,
    )


def psd_log_prob(data, *, num_anchors, num_variables, count):
    root, anchors = torch.randn(num_anchors, num_anchors), torch.randn(num_anchors, num_variables)
    matrix, x = root @ root.T, torch.randn(count, num_variables)
    model = t2c.Squared(t2c.PSDModel(matrix, anchors))
    log_z = model.log_partition().detach()

    def baseline():
        kernels = (torch.cdist(x, anchors).square() / -2).exp()
        return ((kernels @ matrix) * kernels).sum(1).log() - log_z

    return Contest(lambda: model.log_prob(x), baseline, same_log_probs)


def psd_samples(data, *, num_anchors, num_variables, count):
    root, anchors = (torch.randn(num_anchors, n).double() for n in (num_anchors, num_variables))
    model = t2c.Squared(t2c.PSDModel(root @ root.T, anchors))
    return Contest(
        lambda: model.sample(count),
        lambda: baselines.psd_sample(root @ root.T, anchors, count),
        lambda *draws: same_mean(*map(model.log_prob, draws)),
    )


def tree_samples(data, *, sites, count):
    """There is no baseline sampler: a draw is timed against one evaluation under the same mask."""
    circuit = t2c.random_circuit(t2c.trees.balanced(sites), units=16, num_states=2)
    model = t2c.Squared(circuit)
    x = rows(None, count, sites)
    observed = mask("random", count, sites)

    def check(draws, _):
        assert torch.equal(draws[observed], x[observed])

    return Contest(
        lambda: model.sample((), x, observed), lambda: model.log_prob(x, observed), check
    )


def job(name, target, prepare, **sizes):
    return Job(name, target, partial(prepare, **sizes))


JOBS = [
    job("log_prob, rank 32, 8,192 rows", 8, log_prob, rank=32, count=8192),
    job("log_prob, rank 100, 4,096 rows", 4, log_prob, rank=100, count=4096),
    job("log_prob, rank 32, 256 rows", 5, log_prob, rank=32, count=256),
    job(
        "log_prob, complex128, 3 states, rank 20, 5,000 rows",
        10,
        log_prob,
        rank=20,
        count=5000,
        states=3,
        dtype=torch.complex128,
    ),
    job("loss and gradient, rank 32, 256 rows", 5, gradient, rank=32, count=256),
    job("4,096 samples, 100 sites, rank 32, float64", 3, samples, rank=32, count=4096, sites=100),
    job(
        "log_prob after an update, rank 32, 256 rows", 5, log_prob_after_update, rank=32, count=256
    ),
    job("log_prob, 787 sites, rank 37, 8,191 rows", 8, log_prob, rank=37, count=8191, sites=787),
    job("log_prob, ranks 8 to 32, 8,192 rows", 8, log_prob, rank=32, count=8192, ragged=True),
    job(
        "loss and gradient, 787 sites, rank 27, 250 rows",
        5,
        gradient,
        rank=27,
        count=250,
        sites=787,
    ),
    job("4,001 samples, 101 sites, rank 27, float64", 3, samples, rank=27, count=4001, sites=101),
    job("drifting units, rank 32, 8,192 rows", 2, drifting_log_prob, rank=32, count=8192),
    job("drifting units, rank 32, 256 rows", 2, drifting_log_prob, rank=32, count=256),
    job("log_prob, rank 32, 1 row", 1, log_prob, rank=32, count=1),
    job("log_prob, 32 sites, rank 32, 1 row", 1, log_prob, rank=32, count=1, sites=32),
    job("log_prob, 32 sites, rank 32, 256 rows", 2, log_prob, rank=32, count=256, sites=32),
    job(
        "loss and gradient, 32 sites, rank 16, 256 rows", 2, gradient, rank=16, count=256, sites=32
    ),
    job("1,000 samples, 32 sites, rank 32, float64", 2, samples, rank=32, count=1000, sites=32),
    *(
        job(f"{name}, {missing} half missing", target, prepare, rank=32, count=256, missing=missing)
        for name, prepare, missing, target in [
            ("log_prob", marginal_likelihood, "first", 40),
            ("log_prob", marginal_likelihood, "second", 40),
            ("log_prob", marginal_likelihood, "random", 3),
            ("loss and gradient", marginal_gradient, "second", 2),
            ("loss and gradient", marginal_gradient, "random", 2),
            ("marginals", posteriors, "random", 2),
            ("sample", conditional_samples, "random", 2),
            ("sample", conditional_samples, "second", 2),
        ]
    ),
    job(
        "log_prob, 787 sites, rank 27, random half missing",
        3,
        marginal_likelihood,
        rank=27,
        count=250,
        missing="random",
        sites=787,
    ),
    job(
        "tree log_prob, second half missing",
        2,
        tree_marginal_likelihood,
        units=32,
        count=64,
        missing="second",
    ),
    job(
        "tree log_prob, random half missing",
        2,
        tree_marginal_likelihood,
        units=32,
        count=64,
        missing="random",
    ),
    job(
        "PSD log_prob, 500 anchors, 8 variables, 8,192 rows",
        2,
        psd_log_prob,
        num_anchors=500,
        num_variables=8,
        count=8192,
    ),
    job(
        "2,000 PSD samples, 32 anchors, 4 variables",
        2,
        psd_samples,
        num_anchors=32,
        num_variables=4,
        count=2000,
    ),
    *(
        job(f"tree draws, {n:,} variables", None, tree_samples, sites=n, count=64)
        for n in (64, 256, 1024, 4096)
    ),
    job("tree log_prob, 32 units, 256 rows", None, tree_log_prob, units=32, count=256),
    job("tree loss and gradient, 32 units, 256 rows", None, tree_gradient, units=32, count=256),
]
