"""Queries under evidence: known values, extreme scales, long chains and bad input."""

import copy
import math

import numpy as np
import pytest
import torch

import tn2circ as t2c
from tests.benchmarks import baselines
from tests.reference import all_rows, assert_fits, assert_near, naive_train, random_cores
from tests.trains import closed, diagonal, ghz, ones

NAN = math.nan
long_routes = pytest.mark.parametrize("route", ["plan", "kernels"], indirect=True)
kinds = pytest.mark.parametrize("kind", [t2c.Squared, t2c.Monotone])


def tab():
    return t2c.Squared(t2c.Tucker([[1, 2], [3, 4]], [], modes=[]))


@pytest.mark.parametrize("hidden", [0, 1, -7, 0.5, math.inf, NAN])
def test_each_row_has_its_own_mask(hidden, route):
    x = [[0, hidden], [hidden, 0], [hidden, hidden], [1, 1]]
    observed = [[True, False], [False, True], [False, False], [True, True]]
    assert_near(tab().log_prob(x, observed).exp(), [1 / 6, 1 / 3, 1, 8 / 15])


def test_evidence_may_come_after_the_target(route):
    assert_near(tab().marginal([0], [NAN, 0]), [0.1, 0.9])
    assert_near(tab().marginals([NAN, 0]), [[0.1, 0.9], [1, 0]])
    assert_fits(tab().sample(5000, [NAN, 0]), torch.tensor([[0.1, 0], [0.9, 0]]))


def test_a_conditional_loss_ignores_a_wholly_missing_row(route):
    model, given = tab(), [True, False]
    losses = -model.log_prob([[0, 1], [NAN, NAN]], given=given)
    assert losses.tolist() == [pytest.approx(0.22314, abs=1e-5), 0]
    for loss in (losses[1], model.log_prob([NAN, NAN])):
        (gradient,) = torch.autograd.grad(loss, [*model.parameters()])
        assert not gradient.any()


@kinds
def test_impossible_evidence_names_its_row(kind, route):
    model, x = kind(ghz(3)), [[0, 0, NAN], [0, 1, NAN]]
    assert (
        model.log_prob(x).tolist()
        == model.log_evidence(x).tolist()
        == [pytest.approx(-math.log(2)), -math.inf]
    )
    for query in [
        lambda: model.sample(1, x),
        lambda: model.marginal([2], x),
        lambda: model.marginals(x),
        lambda: model.mode(x),
        lambda: model.log_box_prob(0, 1, x),
        lambda: model.log_prob([[0, 0, 0], [0, 1, 0]], given=[True, True, False]),
        lambda: model.marginals(weights=torch.tensor([[1.0, 1], [0, 0]])[:, None].expand(2, 3, 2)),
    ]:
        with pytest.raises(ValueError, match="row 1 has probability 0"):
            query()


@kinds
@long_routes
def test_evidence_that_merely_underflows_is_ordinary(kind, route):
    model, x = kind(ones(600, 4)), torch.randint(4, (2, 600))
    observed = torch.rand(2, 600) < 0.9
    assert_near(model.log_prob(x, observed), -observed.sum(1) * math.log(4), torch.float32)
    assert_near(
        model.marginals(x, observed)[~observed],
        torch.full(((~observed).sum(), 4), 0.25),
        torch.float32,
    )
    assert torch.equal(model.sample((), x, observed)[observed], x[observed])


@kinds
@long_routes
@pytest.mark.parametrize("missing", [[0], [300], [601], [0, 300, 601]], ids=str)
def test_units_may_drift_under_a_mask(kind, missing, route):
    # The second unit falls 2^-300 behind and then wins. A probe shows which unit it is in.
    probe = diagonal([1, 0], [0, 1], dtype=torch.float32)
    cores = [diagonal([1, 0.5], [0.25, 1], dtype=torch.float32)] * 602
    for site in missing:
        cores[site] = probe
    x = torch.tensor([0.0] * 301 + [1.0] * 301)
    x[missing] = NAN
    model, power = kind(closed(cores)), 2 if kind is t2c.Squared else 1
    expected = -power * int((x == 0).sum()) * math.log(2)
    assert (model.log_prob(x) + model.log_partition()).item() == pytest.approx(expected, abs=1e-3)
    assert model.marginals(x)[missing].round(decimals=5).tolist() == [[0, 1]] * len(missing)
    assert model.marginal(missing[:1], x).tolist() == [0, 1]
    assert model.sample(10, x)[:, missing].all()
    assert model.mode(x)[missing].all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("pattern", ["prefix", "suffix", "middle", "ends", "per row", "lengths"])
def test_long_chains_match_plain_loops(pattern, dtype):
    cores, sites = random_cores([2, 3] * 75, 17, dtype), torch.arange(150).expand(40, -1)
    observed = {
        "prefix": sites < 80,
        "suffix": sites >= 70,
        "middle": (sites > 60) & (sites < 75),
        "ends": (sites < 70) | (sites > 75),
        "per row": torch.rand(40, 150) < 0.5,
        "lengths": sites < torch.arange(40)[:, None] * 4,
    }[pattern]
    model = t2c.Squared(t2c.TensorTrain(cores))
    x, cores = model.sample(40), [core.requires_grad_() for core in cores]
    expected = baselines.log_marginal_mass(cores, x, observed) - baselines.log_partition(cores)
    log_probs = model.log_prob(x, observed)
    assert_near(log_probs, expected.detach())
    assert_near(model.marginals(x, observed), baselines.marginals(cores, x, observed))
    log_probs.sum().backward()
    expected.sum().backward()
    (flat,) = model.parameters()
    flat.data = flat.grad
    gradients = torch.cat([core.flatten() for core in t2c.to_tensor_train(model).cores])
    assert_near(gradients, torch.cat([core.grad.flatten() for core in cores]))


@pytest.mark.parametrize("route", ["kernels"], indirect=True)
def test_rows_that_observe_different_ends_sample_together(route):
    cores = random_cores([2, 3, 2, 2, 3], 3, torch.complex128)
    mass, model = naive_train(cores).abs().square(), t2c.Squared(t2c.TensorTrain(cores))
    x = torch.ones(7, 5, dtype=torch.long)
    patterns = ["00000", "10000", "11110", "00011", "01111", "01010", "11111"]
    observed = torch.tensor([[digit == "1" for digit in row] for row in patterns])
    samples, rows = model.sample(20_000, x, observed), all_rows(mass.shape)
    for k, mask in enumerate(observed):
        assert_fits(samples[:, k], mass * (rows[:, mask] == 1).all(1).view(mass.shape))


@kinds
@long_routes
def test_a_seed_repeats_the_batch_and_rows_are_independent_across_chunks(kind, route):
    model, x = kind(ones(40, 2)), torch.full((300, 40), NAN)
    x[:, 7] = 1
    with t2c.memory_budget(2**17):
        first, second = (
            model.sample(2, x, generator=torch.Generator().manual_seed(4)) for _ in "ab"
        )
    assert torch.equal(first, second)
    assert len(first.flatten(0, 1).unique(dim=0)) == 600


def test_a_weight_of_zero_has_its_true_gradient(route):
    model = t2c.Squared(t2c.to_tensor_train(tab()))
    weights = torch.tensor([[1.0, 0], [1, 1]], dtype=torch.float64, requires_grad=True)
    model.log_evidence(weights=weights).backward()
    assert_near(weights.grad, [[1, 5], [0.2, 0.8]])


def regauged_ghz(n, condition):
    cores = ghz(n).cores
    for site in range(n - 1):
        u, v = torch.linalg.qr(torch.randn(2, 2, 2).double()).Q
        gauge = u * torch.tensor([1, 1 / condition]) @ v
        cores[site], cores[site + 1] = (
            cores[site] @ gauge,
            torch.tensordot(gauge.inverse(), cores[site + 1], 1),
        )
    return t2c.TensorTrain(cores)


@pytest.mark.parametrize("condition", [30, 300])
def test_an_ill_conditioned_gauge_does_not_spoil_a_long_chain_s_sums(condition):
    model = t2c.Squared(regauged_ghz(70, condition)).float()
    twin, x = copy.deepcopy(model).double(), torch.full((70,), NAN)
    x[2] = 0
    assert_near(model.log_partition().exp(), twin.log_partition().exp().detach(), torch.float32)
    assert_near(model.log_prob(x).exp(), twin.log_prob(x).exp().detach(), torch.float32)
    assert_near(model.marginals(), twin.marginals(), torch.float32)
    gradients = [torch.autograd.grad(p.log_prob(x), [*p.parameters()])[0] for p in (model, twin)]
    assert_near(*gradients, torch.float32)


@pytest.mark.parametrize("n", [6, 70])
def test_evidence_at_rounding_level_gives_a_distribution_or_an_error(n):
    x = torch.full((n,), NAN)
    x[1], x[3] = 0, 1
    for _ in range(10):
        model = t2c.Squared(regauged_ghz(n, 1))
        for is_valid in [
            lambda p: (p.marginals(x).sum(1) - 1).abs().max() < 1e-12,
            lambda p: p.log_prob(x.nan_to_num(), given=~x.isnan()) <= 0,
            lambda p: p.sample(3, x, return_log_prob=True)[1].max() <= 0,
        ]:
            try:
                assert is_valid(model)
            except ValueError as error:
                assert "has probability 0" in str(error)


def test_a_masked_array_marks_missing_entries():
    assert_near(tab().log_prob(np.ma.masked_array([0, 1], [False, True])).exp(), 1 / 6)


def test_a_scope_with_gaps_takes_wider_arguments():
    model = t2c.Squared(t2c.random_circuit((1, 3), units=2, num_states=2, dtype=torch.float64))
    observed = torch.arange(5) < 2
    assert_near(
        model.log_box_prob([0] * 5, [9, 0, 9, 9, 9]), model.log_prob([0] * 5, observed).detach()
    )
    assert model.plan(10**12, observed).operations > 10**12


def test_batch_axes_broadcast():
    model, x = tab(), torch.zeros(3, 1, 2)
    observed = torch.tensor([[True, False], [False, True], [False, False], [True, True]])
    assert model.log_prob(x, observed).shape == (3, 4)
    assert model.log_prob([0, 0], given=observed).shape == (4,)
    assert (
        model.marginal([1, 0], x, observed).shape
        == model.marginals(x, observed).shape
        == (3, 4, 2, 2)
    )
    assert model.sample((5, 6), x, observed).shape == (5, 6, 3, 4, 2)
    assert model.mode(x, observed).shape == model.moments(x, observed)[0].shape == (3, 4, 2)
    assert [part.shape for part in model.most_probable(2, x, observed[:3])] == [
        (3, 3, 2, 2),
        (3, 3, 2),
    ]
    assert model.marginal([]) == 1


@kinds
def test_an_empty_batch_is_ordinary(kind, route):
    model, x = kind(ones(3, 2)), torch.zeros(0, 3)
    observed = torch.tensor([True, False, False])
    assert (
        model.log_prob(x, observed, given=observed).shape
        == model.log_box_prob(0, 1, x).shape
        == (0,)
    )
    assert model.marginal([1], x, observed).shape == (0, 2)
    assert model.marginals(x, observed).shape == (0, 3, 2)
    assert model.sample(4, x, observed, return_log_prob=True)[1].shape == (4, 0)
    assert model.most_probable(2, x, observed)[0].shape == (0, 2, 3)
    model.log_prob(x, observed).sum().backward()


@pytest.mark.parametrize(
    ("query", "error", "message"),
    [
        (lambda p: p.log_prob([0, 0], [True] * 3), ValueError, r"`observed` has shape \(3,\)"),
        (lambda p: p.log_prob([[0, 0]] * 2, [[True] * 2] * 3), ValueError, "does not broadcast"),
        (lambda p: p.log_prob([0, 0], [1, 0]), TypeError, "boolean mask"),
        (lambda p: p.log_prob([0, 0], given=[0.0, 1.0]), TypeError, "`given` is torch.float64"),
        (
            lambda p: p.log_prob([0, 0], [True, False], given=[False, True]),
            ValueError,
            "variable 1 is `given` but not",
        ),
        (lambda p: p.log_prob([[0, NAN], [2, NAN]]), ValueError, "row 1 of x, variable 0 is 2"),
        (lambda p: p.marginal([0, 0]), ValueError, "twice"),
        (lambda p: p.marginal([2]), ValueError, "Variable 2 is not in"),
        (lambda p: p.marginals(observed=[True, False]), ValueError, "there is no `x`"),
        (lambda p: p.marginals(weights=[1, 1]), ValueError, r"\(\*batch, 2, 2\)"),
        (
            lambda p: p.marginals(weights=[[1, 1], [1, -1]]),
            ValueError,
            "-1.0 for state 1 of variable 1",
        ),
        (lambda p: p.log_box_prob([0, 1], [1, 0]), ValueError, "variable 1"),
        (lambda p: p.log_box_prob([0, NAN], 1), ValueError, "low = nan"),
        (lambda p: p.most_probable(3, [0, NAN]), ValueError, "only 2 completions"),
    ],
)
def test_bad_evidence_is_named(query, error, message):
    with pytest.raises(error, match=message):
        query(tab())


def test_a_table_too_large_is_refused():
    with pytest.raises(t2c.TooLargeError, match="fewer variables"):
        t2c.Squared(ones(60, 2)).marginal(range(60))
