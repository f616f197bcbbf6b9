"""Queries in inference mode, on copies, in threads and forks, and from a read-only install."""

import copy
import gc
import multiprocessing
import os
import pickle
import runpy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest
import torch
from torch.testing import assert_close

import tn2circ as t2c
from tests.properties import queries
from tests.properties.queries import QUERIES, Query
from tn2circ.engine.kernels import vectors
from tn2circ.engine.kernels.vectors import kernel
from tn2circ.limits import collector_paused


def quick_every(step, names):
    return [pytest.param(k, marks=[pytest.mark.long] * (n % step > 0)) for n, k in enumerate(names)]


@pytest.mark.parametrize("name", quick_every(3, QUERIES))
def test_caches_from_inference_mode_serve_training_and_stay_out_of_copies(name):
    query = Query(name)
    with torch.inference_mode():
        value = query()
    twin = copy.deepcopy(query) if len(name) % 2 else pickle.loads(pickle.dumps(query))
    results = query.with_gradients()
    for parameter in query.parameters():
        parameter.data.zero_()
    assert_close(results, twin.with_gradients())
    assert_close(results[0], value)


@pytest.mark.parametrize("name", ["log_prob by x", "samples under evidence", "energy", "entropy"])
def test_a_model_built_in_inference_mode_answers_and_its_copy_trains(name):
    with torch.inference_mode():
        query = Query(name)
        inside = query()
    with torch.no_grad():
        outside = query()
    expected = Query(name).with_gradients()
    assert_close([inside, outside], expected[:1] * 2)
    assert_close(copy.deepcopy(query).with_gradients(), expected)


def answers(model, seed):
    """Return the results of several queries, on rows and masks that only this seed has."""
    generator = torch.Generator().manual_seed(seed)
    x = model.sample(20 + seed, generator=generator)
    observed = torch.rand(x.shape, generator=generator) < 0.7
    loss = model.log_prob(x).sum() + model.log_prob(x, observed).sum()
    completions = model.sample(2, x, observed, generator=generator)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return [x, loss, completions, model.marginals(x, observed), *gradients]


@pytest.mark.parametrize("kind", quick_every(2, ["long", "curves", "mixture", "markov"]))
def test_threads_share_a_model_whose_caches_are_cold(kind, request):
    model, barrier = queries.MODELS[kind](), threading.Barrier(3)
    twin, interval = copy.deepcopy(model), sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    sys.setswitchinterval(1e-5)

    def work(seed):
        barrier.wait()
        return answers(model, seed)

    with ThreadPoolExecutor(barrier.parties) as pool:
        results = list(pool.map(work, range(barrier.parties)))
    assert_close(results, [answers(twin, seed) for seed in range(barrier.parties)])
    assert gc.isenabled()


def test_the_collector_resumes_however_two_pauses_overlap(monkeypatch, request):
    request.addfinalizer(gc.enable)
    (other := collector_paused()).__enter__()

    def seen_just_before_the_other_ends():
        other.__exit__(None, None, None)
        return False

    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", seen_just_before_the_other_ends)
        with collector_paused():
            pass
    assert gc.isenabled()


FORKS = """
import tn2circ as t2c, torch
torch.set_num_threads(2)
model = t2c.Squared(t2c.TensorTrain.random([2] * 70, 16))
x = torch.randint(2, (4000, 70))  # enough for the kernels to use both threads

def score(_=None):
    return model.log_prob(x).detach().numpy()

def in_a_worker():
    options = dict(num_workers=1, multiprocessing_context="fork", timeout=200)
    return list(torch.utils.data.DataLoader([0], collate_fn=score, **options))[0]

before, own, after = in_a_worker(), score(), in_a_worker()
assert abs(before - own).max() < 1e-4 > abs(after - own).max()
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
def test_a_data_loader_forks_before_and_after_the_kernels_have_run():
    root = Path(t2c.__file__).parents[1]
    subprocess.run([sys.executable, "-c", FORKS], check=True, timeout=300, cwd=root)


def test_a_kernel_compiles_where_nothing_can_be_written(tmp_path, monkeypatch):
    # No permission stops root, but nobody can make a folder where a file is.
    (blocked := tmp_path / "__pycache__").touch()
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(blocked))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (path := tmp_path / "installed.py").write_text("def twice(k): return 2 * k")
    twice = runpy.run_path(str(path))["twice"]
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(twice, cache=True)
    assert kernel(twice)(21) == 42


def test_a_kernel_outlives_a_full_disk_and_follows_its_helpers(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    def installed(factor, edition):
        monkeypatch.setattr(vectors, "_EDITION", edition)
        return kernel(runpy.run_path(str(path), {"factor": factor}, __name__)["scale"])

    (path := tmp_path / "installed.py").write_text("def scale(k): return factor * k")
    assert [installed(2, 0)(1), installed(3, 0)(1), installed(3, 1)(1)] == [2, 2, 3]
    monkeypatch.setattr(os, "replace", fail)
    assert installed(4, 2)(1) == 4
