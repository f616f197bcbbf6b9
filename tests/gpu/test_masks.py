"""A squared chain under each row's own mask, on an accelerator's walks."""

import math

import pytest
import torch

import tn2circ as t2c
from tests.benchmarks import baselines
from tests.engine.plain_loops import gradient_cores
from tests.gpu.conftest import DEVICE, squared
from tests.gpu.test_walks import ragged_cores
from tests.reference import assert_fits, assert_near, naive_train, random_cores, wide
from tests.trains import closed, diagonal, ghz
from tn2circ.engine.sampling import sequential

NAN = math.nan
pytestmark = pytest.mark.usefixtures("accelerator")


@pytest.mark.parametrize(
    ("dtype", "budget"), [(torch.float32, 2**27), (torch.float64, 2**16), (torch.complex128, 2**18)]
)
def test_masses_gradients_and_posteriors_match_plain_loops(dtype, budget, no_plan):
    cores, weights = ragged_cores(35, 3, 4, dtype), torch.linspace(1, -0.3, 9).double()
    x = torch.stack([torch.randint(core.shape[1], (9,)) for core in cores], 1)
    model, observed = squared(cores), torch.rand(x.shape) < 0.5
    with t2c.memory_budget(budget):  # the small ones split both rows and sites
        log_probs, marginals = model.log_prob(x, observed), model.marginals(x, observed)
    log_probs.backward(weights.to(log_probs))
    cores = [wide(core).detach().requires_grad_() for core in cores]
    expected = baselines.log_marginal_mass(cores, x, observed) - baselines.log_partition(cores)
    expected.backward(weights)
    assert_near(log_probs, expected.detach(), dtype)
    assert_near(marginals, baselines.marginals(cores, x, observed), dtype)
    found = torch.cat([core.flatten() for core in gradient_cores(model)])
    assert_near(found, torch.cat([core.grad.flatten() for core in cores]), dtype)


def test_a_purified_train_sums_its_hidden_states_too(no_plan, monkeypatch):
    monkeypatch.setattr(sequential, "fill", None)
    cores = random_cores([4, 6, 6], 3, torch.complex128)
    train = t2c.PurifiedTrain(
        [c.unflatten(1, (d, -1)) for c, d in zip(cores, [2, 3, 2], strict=True)]
    )
    mass = naive_train(cores).view(2, 2, 3, 2, 2, 3).abs().square().sum((1, 3, 5))
    model, joint = t2c.Squared(train).to(DEVICE), mass / mass.sum()
    x = [[NAN, 2, NAN], [1, NAN, NAN]]
    assert_near(model.log_prob(x).exp(), torch.stack([joint[:, 2].sum(), joint[1].sum()]))
    assert_near(model.marginals(x)[1, 1], joint[1].sum(1) / joint[1].sum())
    with t2c.memory_budget(2**20):
        samples = model.sample(10_000, x).cpu()
    assert (samples[:, 0, 1] == 2).all() and (samples[:, 1, 0] == 1).all()
    assert_fits(samples[:, 0, ::2], joint[:, 2])
    assert_fits(samples[:, 1, 1:], joint[1])


def test_impossible_evidence_is_zero_and_cannot_be_sampled(no_plan):
    model, x = t2c.Squared(ghz(3)).to(DEVICE), [[1, NAN, NAN], [0, NAN, 1]]
    assert model.log_prob(x).tolist() == pytest.approx([-math.log(2), -math.inf])
    assert model.sample(5, x[:1]).all()
    with pytest.raises(ValueError, match="row 1 has probability 0"):
        model.sample(1, x)


@pytest.mark.parametrize("bits", [15, 60])
def test_units_that_drift_apart_under_a_mask_both_count(bits, request):
    if bits == 15:
        request.getfixturevalue("no_plan")
    small, n = 2.0**-bits, 10
    first, second = (
        diagonal([a, 0], [0, b], dtype=torch.float64) for a, b in [(1, small), (small, 1)]
    )
    model = t2c.Squared(closed([first] * n + [second] * n)).to(DEVICE)
    x = torch.full((2, 2 * n), NAN)
    x[0, -1], x[1, 0] = 1, 0
    assert model.log_prob(x).tolist() == pytest.approx([-math.log(2)] * 2)
    assert model.marginals(x)[:, n].tolist() == [pytest.approx([0, 1]), pytest.approx([1, 0])]
    assert model.sample((), x).tolist() == [[1] * 2 * n, [0] * 2 * n]
