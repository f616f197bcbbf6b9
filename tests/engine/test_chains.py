"""The chain kernels at sizes where they are the default, against plain loops."""

import math
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tn2circ as t2c
from tests.engine import plain_loops
from tests.reference import assert_fits, assert_near, naive_train, random_cores
from tests.trains import closed, diagonal
from tn2circ.engine.kernels import threads
from tn2circ.engine.plan import Plan
from tn2circ.engine.sampling import choice


def ragged_model(dtype=torch.float64, sites=71):
    shape = torch.randint(1, 5, (sites,)).tolist()
    ranks = torch.randint(1, 41, (sites - 1,)).tolist()
    cores = random_cores(shape, ranks, dtype)
    return t2c.Squared(t2c.TensorTrain(cores)), cores


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("num_rows", [1, 7, 3001])
def test_values_and_gradients_match_plain_loops(dtype, num_rows):
    plain_loops.check(ragged_model(dtype)[1], num_rows, is_sampled=True)


def test_threads_change_no_sample_and_no_global_state():
    model, _ = ragged_model()
    count, results = torch.get_num_threads(), []
    try:
        for num_threads in (1, 3):
            torch.set_num_threads(num_threads)
            results.append(model.sample(3000, generator=torch.Generator().manual_seed(5)))
            assert torch.get_num_threads() == num_threads
    finally:
        torch.set_num_threads(count)
    assert torch.equal(*results)
    assert len(results[0].unique(dim=0)) == 3000


def test_callers_may_use_threads_of_their_own():
    model, _ = ragged_model()
    batches = model.sample((6, 2000))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(model.log_prob, batches))
    assert_near(torch.stack(results), model.log_prob(batches).detach())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_kernels_work_in_a_data_loader_worker():
    model, _ = ragged_model()
    x = model.sample(4000)
    expected = model.log_prob(x).detach()
    loader = torch.utils.data.DataLoader(
        [x],
        collate_fn=lambda batch: model.log_prob(batch[0]).detach(),
        num_workers=1,
        multiprocessing_context=multiprocessing.get_context("fork"),
        timeout=120,
    )
    assert_near(next(iter(loader)), expected)


def test_an_error_in_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        threads.run(lambda k: 1 / k, [1, 0, 2], workers=2)


def test_a_small_job_imports_no_heavy_library():
    script = """
import sys, torch, tn2circ as t2c
state = torch.get_rng_state(), torch.get_num_threads(), torch.get_default_dtype()
model = t2c.Squared(t2c.TensorTrain.random([2] * 32, 32, generator=torch.Generator()))
model.log_prob(model.sample(1000, generator=torch.Generator()))
assert not {"h5py", "matplotlib", "numba", "scipy", "tensornetwork", "triton"} & set(sys.modules)
assert torch.equal(state[0], torch.get_rng_state())
assert state[1:] == (torch.get_num_threads(), torch.get_default_dtype())
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_very_long_chain_works():
    n = 10_000
    core = torch.tensor([[[0.6, 0.0], [0.0, 0.8]], [[0.0, 0.6], [0.8, 0.0]]])  # an isometry
    train = t2c.TensorTrain([core[:1], *[core] * (n - 2), core[..., :1] + core[..., 1:]])
    model = t2c.Squared(train)
    x = model.sample(3)
    assert model.log_partition().abs() < 1e-2
    assert_near(
        model.log_prob(x), torch.tensor([0.36, 0.64]).double().log()[x].sum(1), torch.float32
    )
    assert t2c.to_tensor_train(model).ranks == train.ranks
    first = t2c.integrate(model.mass, range(1, n))(torch.arange(2)[:, None].expand(2, n))
    assert_near(first / first.sum(), [0.36, 0.64], torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("num_rows", [1, 30, 700])
def test_a_short_chain_trains_without_a_plan(dtype, num_rows, monkeypatch):
    monkeypatch.setattr(Plan, "__init__", None)
    shape = [2, 3, 1, 4, 2, 2, 3, 2, 2]
    cores = [core + 1 for core in random_cores(shape, [2, 5, 5, 19, 19, 3, 3, 2], dtype)]
    plain_loops.check(cores, num_rows)


def test_a_short_chain_keeps_a_unit_that_single_precision_would_lose():
    big, small = 2.0**80, 2.0**-80
    cores = [diagonal([big, small], [small, big], dtype=torch.float32)] * 3
    circuit = t2c.to_circuit(closed([diagonal([0, 1], [1, 1], dtype=torch.float32), *cores]))
    for num_rows in (1, 50):  # many rows meet tables at both ends
        log_abs = circuit.slog([[0, 0, 1, 1]] * num_rows)[1]
        assert log_abs.tolist() == pytest.approx([math.log(big)] * num_rows)


@pytest.mark.parametrize("count", [1, 10, 4000])
def test_a_short_chain_draws_rightly_however_its_sites_are_joined(count):
    cores = random_cores([2, 3, 1, 2, 3], [2, 5, 5, 3], torch.complex64)
    model = t2c.Squared(t2c.TensorTrain(cores))
    samples = torch.cat([model.sample(count) for _ in range(min(300, 20_000 // count))])
    assert_fits(samples, naive_train(cores).abs().square())


def test_a_few_draws_of_a_long_chain_need_no_canonical_form(monkeypatch):
    monkeypatch.setattr(choice, "CanonicalSampler", None)
    cores = random_cores([2, 3, 2], 2)
    filler = torch.eye(2, dtype=torch.float64)[:, None]
    model = t2c.Squared(t2c.TensorTrain([*cores[:2], *[filler] * 1000, cores[2]]))
    samples = torch.cat([model.sample(200) for _ in range(20)])
    assert_fits(samples[:, [0, 1, -1]], naive_train(cores).square())
