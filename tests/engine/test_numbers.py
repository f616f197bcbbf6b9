"""Scales, zeros and drift: inputs on which floating point gives silent wrong answers."""

import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import tn2circ as t2c
from tests.reference import all_rows, assert_fits, assert_near, naive_train, random_cores
from tests.trains import closed, diagonal, ghz, ones
from tn2circ.engine import schedule
from tn2circ.layers import Hadamard, Kronecker, Sum
from tn2circ.leaves import Gaussian, Table

LN2 = math.log(2)
precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
drift_routes = pytest.mark.parametrize(
    ("dtype", "route"),
    [
        (torch.float32, "plan"),  # which fails in float64 too, on its way to an exponent per unit
        *((dtype, "kernels") for dtype in (torch.float32, torch.float64, torch.complex64)),
    ],
    indirect=["route"],
)
long_routes = pytest.mark.parametrize("route", ["plan", "kernels"], indirect=True)


@long_routes
def test_logarithms_have_no_floor(route):
    log_probs = t2c.Squared(ones(784, 256)).log_prob(torch.randint(256, (3, 784)))
    assert log_probs.tolist() == pytest.approx([-4347.419] * 3, abs=1e-3)


@long_routes
@pytest.mark.parametrize(("value", "log_z"), [(1, 1386.294), (0.01, -17034.386)])
def test_single_precision_neither_overflows_nor_underflows(value, log_z, route):
    model = t2c.Squared(ones(2000, 2, float(value)))
    assert model.log_partition().item() == pytest.approx(log_z, abs=2e-3)
    assert model.log_prob(torch.randint(2, (2000,))).item() == pytest.approx(-1386.294, abs=1e-3)
    assert model.sample(50).double().mean().item() == pytest.approx(0.5, abs=0.01)


@drift_routes
def test_units_that_drift_apart_both_count(dtype, route):
    circuit = t2c.to_circuit(closed([diagonal([1, 0.5], [0.25, 1], dtype=dtype)] * 4000))
    x = torch.tensor([[0] * 2000 + [1] * 2000, [0, 1] * 2000])
    log_abs = circuit.slog(x)[1]
    assert log_abs.tolist() == pytest.approx([-1386.294] * 2, abs=1e-3)

    # The second unit is the whole amplitude, so log|psi| is the sum of the logs of its entries.
    log_abs[0].backward()
    gradients = gradient_cores(circuit)
    for site, state, expected in [(1, 0, 2), (1999, 0, 2), (2000, 1, 1), (3998, 1, 1)]:
        assert gradients[site][1, state, 1].item() == pytest.approx(expected, rel=1e-4)
        assert gradients[site][0, state, 0] == 0


def gradient_cores(circuit):
    """Return a chain's gradient as cores, with 0 for entries that are rightly infinite."""
    (weights,) = circuit.parameters()
    assert not weights.grad.real.isnan().any()
    weights.data = torch.where(weights.grad.isfinite(), weights.grad, 0)
    return t2c.to_tensor_train(circuit).cores


@drift_routes
def test_units_that_drift_apart_in_z_both_count(dtype, route):
    first, second = (diagonal(d, d, dtype=dtype) for d in ([1, 0.5], [0.25, 1]))
    model = t2c.Squared(closed([first] * 2000 + [second] * 2000))
    log_z = model.log_partition()
    assert log_z.item() == pytest.approx(0, abs=1e-5)
    log_z.backward()
    gradients = gradient_cores(model.circuit)
    assert_near(gradients[1000][1, :, 1], [2, 2], dtype)
    assert_near(gradients[3000][1, :, 1], [1, 1], dtype)


@long_routes
@pytest.mark.parametrize("kind", [t2c.Squared, t2c.Monotone])
def test_samples_follow_the_unit_that_wins_in_the_end(kind, route):
    # Unit 0 emits zeros and leads for 300 sites; unit 1 emits ones, and has more mass in all.
    first, second = (
        diagonal([a, 0], [0, b], dtype=torch.float32) for a, b in [(1, 0.5), (0.25, 1)]
    )
    assert kind(closed([first] * 300 + [second] * 300)).sample(20).all()
    assert kind(closed([second] * 300 + [first] * 300)).sample(20).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_wide_product_keeps_its_small_unit(dtype):
    leads, lags = torch.tensor([[1, 2**-10]], dtype=dtype), torch.tensor([[2**-20, 1]], dtype=dtype)
    model = t2c.Squared(t2c.CP([leads] * 500 + [lags] * 500))
    assert model.circuit.slog([0] * 1000)[1].item() == pytest.approx(-5000 * LN2)
    assert model.log_partition().item() == pytest.approx(-10000 * LN2)


def test_a_far_tail_is_exact(route):
    model = t2c.Squared(t2c.Circuit(Gaussian(0, torch.zeros(1), torch.ones(1))))
    assert model.log_prob(torch.tensor([40.0])).item() == pytest.approx(-1600.572, abs=1e-3)
    assert model.log_prob(torch.tensor([1e10])).item() == pytest.approx(-1e20, rel=1e-6)


def test_a_gaussian_unit_far_below_its_neighbour_still_counts(route):
    means = torch.tensor([0.0, 60.0])
    pair = Hadamard(Gaussian(0, means, 1.0), Gaussian(1, means.flip(0), 1.0))
    circuit = t2c.Circuit(Sum(torch.tensor([[1.0, 3.0]]), pair))
    expected = math.log(4) - 1800 - math.log(2 * math.pi)
    assert circuit.slog(torch.zeros(2))[1].item() == pytest.approx(expected)


@precisions
def test_an_exact_zero_spoils_no_other_row(dtype, route):
    model, twin = t2c.Squared(ghz(3, dtype)), t2c.Squared(ghz(3, dtype))
    log_probs = model.log_prob([[0, 1, 0], [0, 0, 0]])
    assert log_probs.tolist() == pytest.approx([-math.inf, -LN2])
    log_probs[1].backward()
    twin.log_prob([0, 0, 0]).backward()
    assert_near(model.circuit.store.weights.grad, twin.circuit.store.weights.grad, dtype)
    assert [part.item() for part in model.circuit.slog([0, 1, 0])] == [0, -math.inf]


def test_a_zero_value_has_its_true_gradient(route):
    circuit = t2c.to_circuit(ghz(3))
    circuit([0, 1, 0]).backward()
    assert gradient_cores(circuit)[1][:, 1].tolist() == [[1, 0], [0, 0]]


@long_routes
def test_the_huge_adjoint_of_a_zero_unit_leaves_other_gradients_finite(route):
    cores = [diagonal([1, 2], [1, 2], dtype=torch.float32)] * 300
    circuit = t2c.to_circuit(closed([diagonal([1, 0], [1, 0], dtype=torch.float32), *cores]))
    circuit.slog([0] * 301)[1].backward()
    assert [core[0, 0, 0].item() for core in gradient_cores(circuit)] == [1] * 301


@pytest.mark.parametrize("kind", [t2c.Squared, t2c.Monotone])
def test_a_zero_model_has_no_probabilities(kind, route):
    cores = [core.abs() for core in random_cores([2, 3, 2], 2)]
    cores[1].zero_()
    model = kind(t2c.TensorTrain(cores))
    assert model.log_partition() == -math.inf
    for query in (lambda: model.log_prob([0, 0, 0]), lambda: model.sample(1)):
        with pytest.raises(ValueError, match="0 everywhere"):
            query()


def test_a_mass_that_cancels_is_never_negative(route):
    masses = []
    for _ in range(40):
        table = torch.randn(3, 1) * torch.tensor([1, 3.0])
        circuit = t2c.Circuit(Sum(torch.tensor([[3.0, -1.0]]), Table(0, table)))
        masses.append(t2c.integrate(t2c.square(circuit))().item())
    assert min(masses) >= 0 and max(masses) < 1e-4


def test_the_conjugate_and_the_sign_survive(route):
    def state(*amplitudes):
        return t2c.to_circuit(t2c.TensorTrain([amplitudes]))

    assert t2c.Squared(state(1, 1j)).log_partition().exp().item() == pytest.approx(2)
    for first, phase in ((-2, -1), (2j, 1j)):
        overlap = t2c.integrate(t2c.multiply(t2c.conjugate(state(1, 0)), state(first, 0)))
        assert [part.item() for part in overlap.slog()] == pytest.approx([phase, LN2])


@pytest.mark.parametrize("bits", [20, 55])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_bad_gauge_changes_nothing(dtype, bits, route):
    cores = random_cores([2, 3, 2, 2, 3], 3, dtype)
    dense = naive_train(cores)
    for site in range(4):
        gauge = 2.0 ** torch.tensor([bits, 0, -bits])[torch.randperm(3)]
        cores[site], cores[site + 1] = cores[site] * gauge, cores[site + 1] / gauge[:, None, None]
    train = t2c.TensorTrain(cores)
    model, mass = t2c.Squared(train), dense.abs().square()
    assert_near(train.dense(), dense, dtype)
    assert_near(model.log_prob(all_rows(dense.shape)).exp(), mass.flatten() / mass.sum(), dtype)
    assert_fits(model.sample(20_000), mass)


def test_a_zero_in_the_batch_spoils_no_gradient_of_a_square(route):
    model = t2c.Squared(ghz(2))
    model.mass([[0, 0], [0, 1]]).sum().backward()
    assert [core.sum().item() for core in gradient_cores(model.circuit)] == [2, 2]


@pytest.mark.parametrize("size", [100, 0.01])
def test_a_zero_value_has_its_true_gradient_at_any_scale(size, route):
    core = torch.tensor([[[size], [0]]], dtype=torch.float64)
    circuit = t2c.to_circuit(t2c.TensorTrain([core] * 200, log_scale=-200 * math.log(size)))
    circuit([1] + [0] * 199).backward()
    assert_near(circuit.store.weights.grad, [0, 1 / size] + [0] * 398)


@long_routes
def test_the_zeros_of_a_monotone_model_have_no_gradient(route):
    core = diagonal([0.9, 0.1], [0.1, 0.9], dtype=torch.float32)
    model = t2c.Monotone(closed([core] * 100))
    model.log_prob([0] * 50 + [1] * 50).backward()
    (weights,) = model.parameters()
    assert weights.grad.isfinite().all() and not weights.grad[weights == 0].any()


def test_samples_of_a_wide_product_survive_cancellation():
    factors, weights = 1 + 3e-7 * torch.randn(2, 40, 100).double(), torch.randn(100).double()
    cp = t2c.CP(factors, weights - weights.mean())
    assert_fits(t2c.Squared(cp).sample(50_000), cp.dense().square())


def test_a_tail_beyond_any_exponent_is_still_right():
    model = t2c.Squared(t2c.Circuit(Sum([[1, 2]], Gaussian(0, [0, 1], [1, 2]))))
    assert model.log_prob([1e150]).item() == pytest.approx(-2.5e299)


def log_space(weights, tree, x):
    """Return log values of positive layers, by sums of exponentials in float64."""
    if isinstance(tree, int):
        return weights[tree][x[:, tree]]
    a, b = (log_space(weights, child, x) for child in tree)
    return ((a[:, :, None] + b[:, None]).flatten(1)[:, None] + weights[tree]).logsumexp(2)


@given(
    seed=st.integers(0, 2**31),
    tree=st.sampled_from([t2c.trees.chain(7), t2c.trees.balanced(7)]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    spread=st.sampled_from([0.1, 0.3, 0.95]),
    zeros=st.sampled_from([0, 0.4]),
)
@example(seed=0, tree=t2c.trees.chain(7), dtype=torch.float64, spread=0.1, zeros=0.4)
@example(seed=12539, tree=t2c.trees.balanced(7), dtype=torch.float64, spread=0.3, zeros=0.4)
def test_any_scales_and_zeros_match_log_space(seed, tree, dtype, spread, zeros, route, monkeypatch):
    monkeypatch.setattr(schedule, "_BLOCK_SIZE", 2**21 if seed % 2 else 200)
    torch.manual_seed(seed)
    limit, arrays = -math.log(torch.finfo(dtype).tiny) * spread, {}

    def layer(node):
        shape = (2, 3) if isinstance(node, int) else (1 if node == tree else 3, 9)
        values = ((2 * torch.rand(shape, dtype=torch.float64) - 1) * limit).exp().to(dtype)
        arrays[node] = values * (torch.rand(shape) >= zeros)
        if isinstance(node, int):
            return Table(node, arrays[node])
        return Sum(arrays[node], Kronecker(*map(layer, node)))

    circuit, x = t2c.Circuit(layer(tree)), all_rows([2] * 7)
    logs = {node: a.double().log().clamp(min=-1e9).requires_grad_() for node, a in arrays.items()}
    expected = log_space(logs, tree, x)[:, 0]
    is_zero, log_abs = expected < -1e8, circuit.slog(x)[1]
    assert torch.equal(log_abs == -math.inf, is_zero)
    if is_zero.all():
        return
    assert_near(log_abs[~is_zero], expected[~is_zero].detach(), dtype)
    log_z = t2c.Squared(circuit).log_partition()
    assert_near(log_z, (2 * expected).logsumexp(0).detach(), dtype)

    # weight * gradient is the derivative by the weight's logarithm, whatever the scale.
    (log_abs[~is_zero].mean() + log_z).backward()
    (expected[~is_zero].mean() + (2 * expected).logsumexp(0)).backward()
    weights = circuit.store.weights
    shares = torch.where(weights == 0, 0, weights * weights.grad).detach()
    wanted = torch.cat([log.grad.flatten() for log in logs.values()])
    assert_near(shares.sort().values, wanted.sort().values, dtype)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e25), (torch.float64, 1e200)])
@pytest.mark.parametrize("power", [1, -1])
def test_a_table_of_any_size_has_its_share_of_z(dtype, size, power, route):
    table = torch.tensor([[1, 2], [3, 1]], dtype=dtype) * size**power
    model = t2c.Squared(t2c.TensorTrain([table[None], torch.tensor([[[1]], [[2]]], dtype=dtype)]))
    (weights,) = model.parameters()
    model.log_partition().backward()
    assert_near(weights * weights.grad, [0.2, 0.8, 0.6, 0.4, 0.8, 1.2], dtype)
