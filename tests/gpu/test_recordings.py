"""CUDA graphs are captured as torch requires, and hold a bounded amount of memory."""

import gc
import itertools
import weakref
from unittest import mock

import pytest
import torch

import tn2circ as t2c
from tests.devices import jobs
from tests.devices.test_replay import replays  # noqa: F401
from tn2circ.engine import passes, replay


@pytest.fixture
def captures(gpu, request, monkeypatch):
    """Give a tree's values at 1, 2 and 3 rows, and list the arguments of the captures."""
    request.getfixturevalue("replays")
    monkeypatch.setattr(replay, "_PLAIN_CALLS", 0)
    monkeypatch.setattr(replay, "_live", weakref.WeakSet())
    circuit = jobs.MODELS["tree"](2).circuit.to(gpu)

    def run():
        with mock.patch("torch.cuda.graph", wraps=torch.cuda.graph) as spy, t2c.gpu_kernels():
            for count in (1, 2, 3):
                circuit(torch.zeros(count, 2))
        return [call.args for call in spy.call_args_list]

    return run


def test_recordings_share_a_pool_and_a_stream(captures):
    (first, _, stream), *others = captures()
    assert [arguments[1:] for arguments in others] == [(first.pool(), stream)] * 2


def test_nothing_is_collected_or_captured_during_a_capture(captures, monkeypatch):
    def upward(*args, plain=passes._upward, **options):
        states.append((gc.isenabled(), replay._lock.locked()))
        return plain(*args, **options)

    states = []
    monkeypatch.setattr(passes, "_upward", upward)
    captures()
    assert states[1::2] == [(False, True)] * 3 and gc.isenabled()


def test_no_recording_is_added_once_they_fill_their_share(captures, monkeypatch):
    allocated = itertools.count(step=3 * 2**20)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: next(allocated))
    with t2c.memory_budget(2**20):
        assert len(captures()) == 2
