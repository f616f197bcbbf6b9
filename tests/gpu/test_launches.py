"""What a chain's jobs ask of an accelerator: few launches, and no wait for each site."""

import pytest
import torch

import tn2circ as t2c
from tests.benchmarks import baselines
from tests.devices.stand_in import DEVICE, StandIn
from tests.reference import assert_near, random_cores
from tn2circ.engine.gpu import norms

SITES = 784  # the plain loops take 6 launches a site for values, 24 with gradients, 11 for samples


@pytest.fixture
def stand_in():
    with StandIn() as device:
        yield device


def cost(device, job):
    device.launches = 0
    device.waits.clear()
    job()
    return device.launches, sum(n for place, n in device.waits.items() if "/gpu/" in place)


def test_launches_are_few_and_each_job_waits_once(stand_in):
    model = t2c.Squared(t2c.TensorTrain.random([2] * SITES, 4)).to(DEVICE)
    x = torch.randint(2, (300, SITES)).to(DEVICE)
    launches, waits = cost(stand_in, lambda: model.log_prob(x).mean().backward())
    assert launches < 3 * SITES and waits == 4  # values and Z, and their gradients
    for rows in (x, x[:1]):
        launches, waits = cost(stand_in, lambda rows=rows: model.log_prob(rows))
        assert launches < SITES / 3 and waits == 1
    launches, waits = cost(stand_in, lambda: model.sample(20))
    assert launches < 2 * SITES and waits == 1
    assert "paired spans" in str(model.plan(300))


def test_few_rows_take_logarithmic_depth(stand_in):
    counts = []
    for sites in (128, 2048):
        circuit = t2c.to_circuit(t2c.TensorTrain.random([2] * sites, 3)).to(DEVICE)
        x = torch.zeros(2, sites).to(DEVICE)
        counts.append(cost(stand_in, lambda c=circuit, x=x: c.slog(x)[1].sum().backward())[0])
    assert counts[1] < 2 * counts[0]


def test_the_observed_end_of_a_chain_takes_the_walks(stand_in, monkeypatch):
    monkeypatch.setattr(t2c.models.masses, "_PLANNING_WORK", 0)
    cores, x = random_cores([2] * 400, 3), torch.randint(2, (5, 400))
    model, observed = t2c.Squared(t2c.TensorTrain(cores)).to(DEVICE), torch.arange(400) < 390
    expected = baselines.log_marginal_mass(cores, x, observed.expand(5, -1))
    assert_near(model.log_prob(x, observed).cpu(), expected - baselines.log_partition(cores))
    assert cost(stand_in, lambda: model.log_prob(x, observed))[0] < 400


def test_masks_take_few_launches_and_one_wait_a_pass(stand_in, monkeypatch):
    monkeypatch.setattr(t2c.models.masses, "_PLANNING_WORK", 0)
    sites = 128  # the plain loops take 16 launches a site for values, and 33 to 40 for the others
    model = t2c.Squared(t2c.TensorTrain.random([2] * sites, 3)).to(DEVICE)
    x, observed = torch.randint(2, (4, sites)), torch.rand(4, sites) < 0.5
    model.log_partition()
    for most, passes, job in [
        (7, 1, lambda: model.log_prob(x, observed)),
        (16, 3, lambda: model.log_prob(x, observed).sum().backward()),
        (16, 2, lambda: model.marginals(x, observed)),
        (20, 1, lambda: model.sample(2, x, observed)),
    ]:
        launches, waits = cost(stand_in, job)
        assert launches < most * sites and waits == passes


@pytest.mark.parametrize(("sites", "states", "rank"), [(64, 2, 8), (32, 2, 22), (16, 256, 2)])
def test_the_walks_stay_within_a_few_budgets(sites, states, rank, stand_in, no_plan, monkeypatch):
    monkeypatch.setattr(norms, "_MIN_TRANSFER_SITES", 64)
    model = t2c.Squared(t2c.TensorTrain(random_cores([states] * sites, rank))).to(DEVICE)
    with t2c.memory_budget(2**20):
        model.log_prob(x := model.sample(60)).sum().backward()
        model.log_prob(x[:8], torch.rand(8, sites) < 0.5).sum().backward()
    assert 2**19 < stand_in.peak_bytes < 5 * 2**20
