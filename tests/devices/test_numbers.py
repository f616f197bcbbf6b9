"""Extreme scales, zeros and drift on a GPU, by default and with its kernels."""

import math

import pytest
import torch

import tn2circ as t2c
from tests.reference import assert_near
from tests.trains import closed, diagonal, ghz, ones
from tn2circ.layers import Sum
from tn2circ.leaves import Gaussian

LN2 = math.log(2)
HALF = 2000 if torch.cuda.is_available() else 600  # enough sites to drift out of float64's range


@pytest.fixture(params=["torch", "kernels"] if torch.cuda.is_available() else ["torch"])
def gpu(gpu, request):
    with t2c.gpu_kernels(request.param == "kernels"):
        yield gpu


def test_logarithms_have_no_floor(gpu):
    log_probs = t2c.Squared(ones(784, 256)).to(gpu).log_prob(torch.randint(256, (3, 784)))
    assert log_probs.tolist() == pytest.approx([-4347.419] * 3, abs=1e-3)


@pytest.mark.parametrize(("value", "log_z"), [(1, 1386.294), (0.01, -17034.386)])
def test_single_precision_neither_overflows_nor_underflows(value, log_z, gpu):
    model = t2c.Squared(ones(2000, 2, float(value))).to(gpu)
    assert model.log_partition().item() == pytest.approx(log_z, abs=2e-3)
    assert model.log_prob(torch.randint(2, (2000,))).item() == pytest.approx(-1386.294, abs=1e-3)
    assert model.sample(50).double().mean().item() == pytest.approx(0.5, abs=0.01)


def drifting(first, second, quantity, gpu):
    """Return a quantity on the GPU, once its gradient has proved equal to the CPU's."""
    results = []
    for device in ("cpu", gpu):
        model = t2c.Squared(closed([first] * HALF + [second] * HALF)).to(device)
        (weights,) = model.parameters()
        value = quantity(model)
        results.append(torch.autograd.grad(value, weights)[0].where(weights != 0, 0))
    assert_near(*results, torch.float32)
    return value.item()


@pytest.mark.long
def test_units_that_drift_apart_both_count(gpu):
    core, x = diagonal([1, 2**-2], [2**-4, 1], dtype=torch.float32), [0] * HALF + [1] * HALF
    log_abs = drifting(core, core, lambda model: model.circuit.slog(x)[1], gpu)
    assert log_abs == pytest.approx(-2 * HALF * LN2)


@pytest.mark.long
def test_units_that_drift_apart_in_z_both_count(gpu):
    first, second = (diagonal(d, d, dtype=torch.float32) for d in ([1, 0.5], [0.25, 1]))
    assert drifting(first, second, t2c.Squared.log_partition, gpu) == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("kind", [t2c.Squared, t2c.Monotone])
def test_the_unit_that_wins_in_the_end_has_the_mass_and_the_samples(kind, gpu):
    # Unit 0 emits zeros, and leads by more than float64's range; unit 1 has more mass in all.
    first, second = (
        diagonal([a, 0], [0, b], dtype=torch.float64) for a, b in [(1, 2**-140), (2**-150, 1)]
    )
    model = kind(closed([first] * 8 + [second] * 8)).to(gpu)
    expected = [-80 * LN2 * (1 + (kind is t2c.Squared)), 0]
    assert model.log_prob([[0] * 16, [1] * 16]).tolist() == pytest.approx(expected, abs=1e-9)
    assert model.sample(20).all()


def test_a_far_tail_is_exact(gpu):
    circuit = t2c.Circuit(Sum(torch.ones(1, 1), Gaussian(0, torch.zeros(1), torch.ones(1))))
    log_prob = t2c.Squared(circuit).to(gpu).log_prob(torch.tensor([40.0]))
    assert log_prob.item() == pytest.approx(-1600.572, abs=1e-3)


@pytest.mark.parametrize("n", [3, 40])
def test_an_exact_zero_spoils_no_other_row(n, gpu):
    model, twin = t2c.Squared(ghz(n)).to(gpu), t2c.Squared(ghz(n))
    log_probs = model.log_prob([[0, 1] + [0] * (n - 2), [0] * n])
    assert log_probs.tolist() == pytest.approx([-math.inf, -LN2])
    log_probs[1].backward()
    twin.log_prob([0] * n).backward()
    assert_near(model.circuit.store.weights.grad, twin.circuit.store.weights.grad, torch.float32)
    with pytest.raises(ValueError, match="row 0 has probability 0"):
        model.sample(1, [[0, 1] + [math.nan] * (n - 2)])


def test_sums_and_samples_repeat_bit_for_bit(gpu):
    anchors = torch.randint(2, (9, 2)).double()  # many products of them are the same function
    psd = t2c.Squared(t2c.PSDModel(torch.eye(9).double() + 1, anchors)).to(gpu)
    assert torch.equal(*(psd.sample(9, generator=torch.Generator().manual_seed(1)) for _ in "ab"))
    leaves = [Gaussian(0, torch.randn(2).double(), torch.ones(2).double()) for _ in range(9)]
    circuit, x = t2c.Circuit(Sum(torch.randn(1, 18), *leaves)).to(gpu), torch.randn(50, 1)
    assert torch.equal(circuit(x), circuit(x))
