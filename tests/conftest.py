import collections
import os
import zlib
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.cases import WITH_CHAINS
from tests.devices.stand_in import DEVICE, StandIn
from tn2circ.engine import chain, passes, replay, schedule
from tn2circ.engine.kernels import threads
from tn2circ.engine.steps import Tier, inner, leaves
from tn2circ.engine.switches import gpu_kernels
from tn2circ.scaled import UnitScaled
from tn2circ.scaled.floats import double

settings.register_profile(
    "quick",
    max_examples=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=1000)
settings.load_profile("quick")

HAS_CUDA = torch.cuda.is_available()
if not HAS_CUDA:
    os.environ["TRITON_INTERPRET"] = "1"  # it must come before any import of Triton


def pytest_addoption(parser):
    parser.addoption(
        "--thorough",
        action="store_true",
        help="run the contract in every dtype down every route, and the tests marked `long`",
    )
    parser.addoption(
        "--stand-in-share",
        type=int,
        default=24,
        help="the stand-in GPU is slow, so it runs one in so many contract tests",
    )


def pytest_xdist_setupnodes():
    """Keep the workers' thread pools from competing for the same cores."""
    os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if params_of(item).get("device") == "gpu" or "gpu" in item.fixturenames:
            item.add_marker("gpu")
    items[:] = [item for item in items if not is_repeat(item)]
    if not HAS_CUDA:
        items[:] = sample(items, config.getoption("thorough"), config.getoption("stand_in_share"))


def params_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def is_repeat(item):
    """Return whether a run down a route would only repeat another."""
    params = params_of(item)
    route, name, is_gpu = params.get("route"), params.get("name"), params.get("device") == "gpu"
    if is_gpu and route == "kernels" and not HAS_CUDA:
        return True
    if name is None or route is None:
        return False
    if route == "per-unit":  # it is in double precision, whatever the model is in
        return params.get("dtype") in (torch.float32, torch.complex64) and name != "tree"
    # Under evidence, "short" also stands for the plan that serves every pattern.
    is_for_chains = route == "kernels" or (route == "short" and "evidence" not in item.nodeid)
    return is_for_chains and not (is_gpu and route == "kernels") and name not in WITH_CHAINS


def sample(items, is_thorough, stand_in_share):
    """Keep one dtype of each slow contract test, a different one from test to test."""
    groups = collections.defaultdict(list)
    for item in items:
        params = dict(params_of(item))
        is_stand_in = params.get("device") == "gpu"
        is_slow = "evidence" in item.nodeid and params.get("route") != "kernels"
        is_slow = is_stand_in or (is_slow and not is_thorough)
        if not is_thorough and item.get_closest_marker("long"):
            continue
        if not (is_slow and "test_contract" in item.nodeid):
            groups[item.nodeid].append(item)
            continue
        params.pop("dtype", None)
        key = " ".join([item.originalname, *(getattr(v, "__name__", v) for v in params.values())])
        if not is_stand_in or zlib.crc32(key.encode()) // 4 % stand_in_share == 0:
            groups[key].append(item)
    return [group[zlib.crc32(key.encode()) % len(group)] for key, group in groups.items()]


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on CUDA if there is one, or else on a stand-in")
    config.addinivalue_line("markers", "long: without CUDA, it runs only with --thorough")


@pytest.fixture
def gpu():
    """CUDA if there is one, and otherwise its stand-in."""
    if HAS_CUDA:
        yield torch.device("cuda", 0)
    else:
        with StandIn():
            yield DEVICE


@pytest.fixture(params=["cpu", "gpu"])
def device(request, monkeypatch):
    """On a GPU, the route "short" is the torch walks, and "kernels" is Triton and CUDA graphs."""
    if request.param == "cpu":
        yield torch.device("cpu")
        return
    monkeypatch.setattr(replay, "_PLAIN_CALLS", 0)
    monkeypatch.setattr(schedule, "_GPU_SCALE", 1)
    with gpu_kernels(params_of(request.node).get("route") == "kernels"):
        yield request.getfixturevalue("gpu")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["plan", "per-unit", "short", "kernels"])
def route(request, monkeypatch):
    """Send jobs of any size down each route that the engine would choose for some."""
    is_gpu = params_of(request.node).get("device") == "gpu"
    if request.param == "kernels" or (is_gpu and request.param == "short"):
        monkeypatch.setattr(chain, "_MIN_WORK", 0)
        monkeypatch.setattr(chain, "MIN_SITES", 2)
        monkeypatch.setattr(threads, "_MIN_WORK", 1)
        request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
        torch.set_num_threads(2)
    else:
        monkeypatch.setattr(chain, "_MAX_REAL_RANK", 0)
    if request.param != "short":
        monkeypatch.setattr(chain, "_MAX_SHORT_CORE", 0)
    monkeypatch.setattr(passes, "_SMALL_STEP", 0)
    monkeypatch.setattr(passes, "_SMALL_GPU_STEP", 0)
    if request.param == "plan" and "contract" in request.module.__name__:  # as if it were large
        monkeypatch.setattr(schedule, "_BLOCK_SIZE", 200)
        monkeypatch.setattr(leaves, "_LARGE_STACK", 20)
        monkeypatch.setattr(inner, "_MIN_FOR_KERNEL", 10)
    if request.param == "per-unit":
        monkeypatch.setattr(
            passes, "choose_tiers", lambda _, s, *__: [Tier(UnitScaled, double(s.dtype))]
        )
    return request.param
