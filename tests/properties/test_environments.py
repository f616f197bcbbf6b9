"""Queries in inference mode, on copies, in threads and forks, and from a read-only install."""

import copy
import gc
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import tn2circ as t2c
from tests.properties import queries
from tests.properties.queries import QUERIES, Query
from tn2circ.limits import collector_paused


@pytest.mark.parametrize("name", QUERIES)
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


@pytest.mark.parametrize("kind", ["long", "curves", "mixture", "markov"])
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


def run_python(script, **options):
    options = {"cwd": Path(t2c.__file__).parents[1]} | options
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300, **options)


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
    run_python(FORKS)


def test_kernels_run_where_nothing_can_be_written(tmp_path):
    # No permission stops root, but nobody can make a folder where a file is.
    package = shutil.copytree(Path(t2c.__file__).parent, tmp_path / "tn2circ")
    shutil.rmtree(cache := package / "engine" / "kernels" / "__pycache__", ignore_errors=True)
    cache.touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(cache))
    script = f"""
import sys, torch, tn2circ as t2c
assert t2c.to_circuit(t2c.TensorTrain(torch.full((70, 1, 2, 1), 2.0)))([0] * 70) == 2.0**70
assert "numba" in sys.modules and t2c.__path__ == [{str(package)!r}]
"""
    run_python(script, cwd=tmp_path, env=os.environ | homes)
    assert not list(tmp_path.rglob("*.nbi"))
