"""An accelerator's walks along a chain, in torch and in Triton, through the public API."""

import functools
import math
import sys
from unittest import mock

import pytest
import torch

import tn2circ as t2c
from tests.engine import plain_loops
from tests.engine.plain_loops import gradient_cores
from tests.gpu.conftest import DEVICE, HAS_CUDA, squared
from tests.reference import (
    DTYPES,
    all_rows,
    assert_fits,
    assert_near,
    naive_train,
    random_cores,
    wide,
)
from tests.trains import closed, diagonal, ghz, ones
from tn2circ.engine.gpu import norms
from tn2circ.engine.switches import gpu_kernels

LN2 = math.log(2)
only_torch = pytest.mark.parametrize("walks", ["torch"], indirect=True)
# The interpreter takes milliseconds a site.
long_walks = pytest.mark.parametrize("walks", ["torch", "triton"][: 1 + HAS_CUDA], indirect=True)


def ragged_cores(sites, states, rank, dtype):
    """Return cores of both signs but mostly positive, so that amplitudes do not cancel."""
    shape = torch.randint(max(1, states - 2), states + 1, (sites,)).tolist()
    ranks = torch.randint(max(1, rank // 2), rank + 1, (sites - 1,)).tolist()
    shape[0], ranks[sites // 2 : sites // 2 + 1] = states, [rank] * (sites > 2)
    cores = random_cores(shape, ranks, dtype)
    return [core + 1.5 / math.sqrt(len(core)) for core in cores]


check_against_plain_loops = functools.partial(plain_loops.check, device=DEVICE)


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_match_enumeration(dtype, walks, no_plan):
    cores = random_cores([2, 3, 1, 4, 2], [2, 5, 3, 6], dtype)
    dense, model = naive_train(cores), squared(cores)
    assert_near(model.circuit(all_rows(dense.shape)).cpu(), dense.flatten(), dtype)
    assert_near(model.log_partition().cpu(), dense.abs().square().sum().log(), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_match_plain_loops(dtype, walks, no_plan):
    check_against_plain_loops(ragged_cores(19 if walks == "torch" else 6, 3, 7, dtype), 11)


@long_walks
@pytest.mark.parametrize(
    ("sites", "states", "num_rows", "dtype"),
    [
        (1, 5, 3, torch.float64),
        (203, 2, 1, torch.complex128),  # each row's own products, from the start
        (203, 2, 21, torch.float32),  # tables, and then those
        (71, 2, 1100, torch.complex64),  # tiles of rows
        (37, 300, 40, torch.float64),
        (2100, 2, 2, torch.float64),  # transfer matrices
    ],
)
def test_every_level_matches_plain_loops(sites, states, num_rows, dtype, walks, no_plan):
    check_against_plain_loops(ragged_cores(sites, states, 5, dtype), num_rows)


@pytest.mark.parametrize(("rank", "dtype"), [(37, torch.float64), (130, torch.float32)])
def test_ranks_beyond_one_block_match_plain_loops(rank, dtype, walks, no_plan):
    check_against_plain_loops(ragged_cores(4, 2, rank, dtype), 2)


@pytest.mark.skipif(not HAS_CUDA, reason="it needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(("sites", "rank", "num_rows"), [(787, 27, 2001), (21, 256, 515)])
def test_large_jobs_match_plain_loops(sites, rank, num_rows, dtype, walks, no_plan):
    check_against_plain_loops(ragged_cores(sites, 2, rank, dtype), num_rows)


@only_torch
def test_a_small_budget_splits_rows_and_spans(walks, no_plan):
    cores = ragged_cores(40, 2, 4, torch.float64)
    with t2c.memory_budget(100_000):
        check_against_plain_loops(cores, 150)
        assert len(squared(cores).sample(200).unique(dim=0)) == 200


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_several_outputs_and_sums_match_enumeration(dtype, walks, no_plan):
    shape, cores = [2, 3, 2], random_cores([2, 3, 2, 3], 3, dtype)
    cores = [core.requires_grad_() for core in cores[:3]]
    layer = t2c.leaves.Table(0, cores[0][0])
    for site, core in enumerate(cores[1:], 1):
        leaf = t2c.leaves.Indicator(site, shape[site])
        layer = t2c.layers.Sum(core.flatten(0, 1).T, t2c.layers.Kronecker(layer, leaf))
    model, x = t2c.Squared(t2c.Circuit(layer)).to(DEVICE), all_rows(shape)
    mass = torch.einsum("aib,bjc,ckd->ijkd", *map(wide, cores)).abs().square().sum(3)
    expected = (mass / mass.sum()).log().flatten()
    assert_near((log_probs := model.log_prob(x)).cpu(), expected.detach(), dtype)
    (found,) = torch.autograd.grad(log_probs[:5].sum(), list(model.parameters()))
    wanted = torch.cat([g.flatten() for g in torch.autograd.grad(expected[:5].sum(), cores)])
    assert_near(found.cpu().abs().sort().values, wanted.abs().sort().values, dtype)


def test_a_monotone_chain_sums_what_rows_miss(walks, no_plan):
    cores = [core.abs() for core in random_cores([2, 3, 2], 3)]
    joint = naive_train(cores) / naive_train(cores).sum()
    model = t2c.Monotone(t2c.TensorTrain(cores)).to(DEVICE)
    probabilities = model.log_prob([[1, math.nan, 0], [math.nan, 2, math.nan]]).exp()
    assert_near(probabilities.cpu(), torch.stack([joint[1, :, 0].sum(), joint[:, 2].sum()]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_samples_fit_and_repeat(dtype, walks, no_plan):
    cores = random_cores([2, 3, 1, 2], [2, 5, 3], dtype)
    cores[1][:, 1] = 0
    model, count = squared(cores), 400 if walks == "triton" and not HAS_CUDA else 50_000
    assert_fits(model.sample(count).cpu(), naive_train(cores).abs().square())
    first, second = (model.sample(30, generator=torch.Generator().manual_seed(3)) for _ in "ab")
    assert torch.equal(first, second)


@only_torch
def test_samples_of_spans_and_of_purified_trains_fit(walks, no_plan):
    cores = random_cores([2, 3, *[1] * 64, 2, 3], 3)
    samples = squared(cores).sample(20_000).cpu()
    assert not samples[:, 2:-2].any()
    middle = torch.linalg.multi_dot([core[:, 0] for core in cores[2:-2]])[:, None]
    dense = naive_train([*cores[:2], middle, *cores[-2:]])
    assert_fits(samples[:, [0, 1, 2, -2, -1]], dense.square())

    cores = random_cores([4, 6, 6], 3)
    train = t2c.PurifiedTrain(
        [c.unflatten(1, (d, -1)) for c, d in zip(cores, [2, 3, 2], strict=True)]
    )
    mass = naive_train(cores).view(2, 2, 3, 2, 2, 3).square().sum((1, 3, 5))
    assert_fits(t2c.Squared(train).to(DEVICE).sample(20_000).cpu(), mass)


def test_both_walks_draw_the_same_samples(accelerator, no_plan, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(norms, "_MAX_DEPTH", 0)
    cores, draws = random_cores([3] * (300 if HAS_CUDA else 9), 19, torch.complex128), []
    for enabled in (False, True):
        with gpu_kernels(enabled):
            draws.append(squared(cores).sample(35, generator=torch.Generator().manual_seed(1)))
    assert torch.equal(*draws)


@long_walks
@pytest.mark.parametrize(("value", "log_z"), [(1, 1386.294), (0.01, -17034.386)])
def test_single_precision_neither_overflows_nor_underflows(value, log_z, walks, no_plan):
    model = t2c.Squared(ones(2000, 2, float(value))).to(DEVICE)
    assert model.log_partition().item() == pytest.approx(log_z, abs=2e-3)
    assert model.log_prob(torch.randint(2, (2000,))).item() == pytest.approx(-1386.294, abs=1e-3)
    assert model.sample(50).double().mean().item() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float32, 1e-42), (torch.float32, 3e38), (torch.float64, 1e-300)]
)
def test_cores_at_the_ends_of_the_range_are_exact(dtype, size, walks, no_plan):
    core = torch.tensor([[[size], [size]]], dtype=dtype)
    model = squared([core] * 5)
    assert model.log_partition().item() == pytest.approx(5 * (LN2 + 2 * math.log(core[0, 0, 0])))
    assert model.log_prob([0, 1, 1, 0, 1]).item() == pytest.approx(-5 * LN2)


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [(torch.float32, 48), (torch.complex64, 48), (torch.float32, 140), (torch.float64, 800)],
)
def test_units_that_drift_apart_both_count(dtype, bits, walks, request):
    if bits == 48:  # double precision holds this drift
        request.getfixturevalue("no_plan")
    small, n = 2.0 ** -(bits / 2), 5
    circuit = t2c.to_circuit(closed([diagonal([1, small], [small**2, 1], dtype=dtype)] * 2 * n))
    log_abs = circuit.to(DEVICE).slog([0] * n + [1] * n)[1]
    assert log_abs.item() == pytest.approx(n * math.log(small))
    log_abs.backward()
    gradients = gradient_cores(circuit)
    assert gradients[3][1, 0, 1].item() == pytest.approx(1 / small, rel=1e-4)
    assert gradients[n + 3][1, 1, 1].item() == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("bits", [15, 60])
def test_units_that_drift_apart_in_z_both_count(bits, walks, request):
    if bits == 15:
        request.getfixturevalue("no_plan")
    small, n = 2.0**-bits, 6
    first, second = (
        diagonal([a, 0], [0, b], dtype=torch.float32) for a, b in [(1, small), (small**2, 1)]
    )
    model = t2c.Squared(closed([first] * n + [second] * n)).to(DEVICE)
    assert model.sample(20).all()
    log_z = model.log_partition()
    assert log_z.item() == pytest.approx(2 * n * math.log(small))
    log_z.backward()
    gradients = gradient_cores(model)
    assert_near(gradients[3][1, :, 1], [0, 2 / small], torch.float32)
    assert_near(gradients[n + 3][1, :, 1], [0, 2], torch.float32)


@long_walks
def test_thousands_of_sites_of_drift_are_exact(walks):
    cores = [diagonal([1, 0.5], [0.25, 1], dtype=torch.float32)] * 4000
    log_abs = t2c.to_circuit(closed(cores)).to(DEVICE).slog([0] * 2000 + [1] * 2000)[1]
    assert log_abs.item() == pytest.approx(-1386.294, abs=1e-3)
    first, second = (diagonal(d, d, dtype=torch.float32) for d in ([1, 0.5], [0.25, 1]))
    model = t2c.Squared(closed([first] * 2000 + [second] * 2000)).to(DEVICE)
    assert model.log_partition().item() == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_an_exact_zero_spoils_no_other_row(dtype, walks, no_plan):
    model, twin = (t2c.Squared(ghz(3, dtype)).to(DEVICE) for _ in "ab")
    log_probs = model.log_prob([[0, 1, 0], [0, 0, 0]])
    assert log_probs.tolist() == pytest.approx([-math.inf, -LN2])
    log_probs[1].backward()
    twin.log_prob([0, 0, 0]).backward()
    assert_near(*(next(each.parameters()).grad.cpu() for each in (model, twin)), dtype)
    circuit = t2c.to_circuit(ghz(3, dtype)).to(DEVICE)
    circuit([0, 1, 0]).real.backward()
    assert gradient_cores(circuit)[1][:, 1].tolist() == [[1, 0], [0, 0]]


def test_a_zero_model_has_no_probabilities(walks, no_plan):
    model = squared([k * core for k, core in enumerate(random_cores([2, 3, 2], 2))])
    assert model.log_partition() == -math.inf
    with pytest.raises(ValueError, match="0 everywhere"):
        model.sample(1)


@only_torch
def test_samples_survive_a_gauge_that_cancels(walks):
    cores = random_cores([2, 3, 2], 2)
    mass, gauge = (
        naive_train(cores).square(),
        torch.tensor([[1, 1], [1, 1 + 4e-8]], dtype=torch.float64),
    )
    cores[0], cores[1] = cores[0] @ gauge, torch.tensordot(gauge.inverse(), cores[1], 1)
    assert_fits(squared(cores).sample(50_000).cpu(), mass)


def test_gradients_repeat_bit_for_bit(walks, no_plan):
    cores = ragged_cores(200 if HAS_CUDA else 5, 2, 5, torch.float32)
    x, found = torch.zeros(3000 if HAS_CUDA else 30, len(cores)), []
    for model in (squared(cores), squared(cores)):
        found += torch.autograd.grad(model.log_prob(x).sum(), list(model.parameters()))
    assert torch.equal(*found)


def test_each_loop_is_one_kernel_if_asked(accelerator, no_plan):
    kernels = pytest.importorskip("tn2circ.engine.gpu.triton_walks")
    model, names = squared(random_cores([2] * 3, 2)), ["walk", "walk_grams", "draw"]
    spies = {name: mock.Mock(wraps=getattr(kernels, name)) for name in names}
    with mock.patch.multiple(kernels, **spies):
        with gpu_kernels():
            loss = model.log_prob(model.sample(5)).sum()
        loss.backward()  # it follows its forward pass, with a walk from each end
    assert [spies[name].call_count for name in names] == [3, 1, 1]


def test_kernels_run_only_if_asked_and_name_what_is_missing(accelerator, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    model = squared(random_cores([2] * 20, 3))
    model.log_prob(model.sample(5)).sum().backward()
    with gpu_kernels(), pytest.raises(ImportError, match="pip install triton"):
        model.sample(5)
