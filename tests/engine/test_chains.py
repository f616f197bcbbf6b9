"""The chain kernels at sizes where they are the default, against plain loops."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tn2circ as t2c
from tests.benchmarks import baselines
from tests.reference import assert_near, random_cores
from tn2circ.engine.kernels import threads


def ragged_model(dtype=torch.float64, sites=71):
    shape = torch.randint(1, 5, (sites,)).tolist()
    ranks = torch.randint(1, 41, (sites - 1,)).tolist()
    cores = random_cores(shape, ranks, dtype)
    return t2c.Squared(t2c.TensorTrain(cores)), cores


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("num_rows", [1, 7, 3001])
def test_values_and_gradients_match_plain_loops(dtype, num_rows):
    model, cores = ragged_model(dtype)
    x, weights = model.sample(num_rows), torch.randn(num_rows, dtype=torch.float64)
    cores = [core.requires_grad_() for core in cores]
    expected = 2 * baselines.log_amplitude(cores, x) - baselines.log_partition(cores)
    log_probs = model.log_prob(x)
    assert_near(log_probs, expected.detach())
    (log_probs @ weights).backward()
    (expected @ weights).backward()
    (flat,) = model.parameters()
    flat.data = flat.grad
    gradients = torch.cat([core.flatten() for core in t2c.to_tensor_train(model).cores])
    assert_near(gradients, torch.cat([core.grad.flatten() for core in cores]))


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
