"""These tests run on CUDA if there is one. Otherwise the CPU takes an accelerator's routes."""

import math

import pytest
import torch

import tn2circ as t2c
from tests.conftest import HAS_CUDA
from tn2circ.engine import chain, passes
from tn2circ.engine.gpu import cores, spans
from tn2circ.engine.sampling import choice
from tn2circ.engine.switches import gpu_kernels

DEVICE = torch.device("cuda" if HAS_CUDA else "cpu")


@pytest.fixture
def accelerator(monkeypatch):
    """Give chains of any length the accelerator's walks."""
    monkeypatch.setattr(chain, "_MIN_WORK", 0)
    if not HAS_CUDA:
        monkeypatch.setattr(chain, "_HOST", None)
        monkeypatch.setattr(cores, "_TRITON_DEVICE", "cpu")


@pytest.fixture(params=["torch", "triton"])
def walks(request, accelerator, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
        monkeypatch.setattr(spans, "_CACHED_BYTES", math.inf)  # so that it is always the cheaper
        monkeypatch.setattr(spans, "_ENTRIES_IN_ONE_BLOCK", math.inf)
    with gpu_kernels(request.param == "triton"):
        yield request.param


@pytest.fixture
def no_plan(monkeypatch):
    """Fail if the walks leave a job to the general engine, which would hide their faults."""

    def refuse(*_):
        raise AssertionError("The chain's walks gave up.")

    monkeypatch.setattr(passes, "forward", refuse)
    monkeypatch.setattr(passes, "backward", refuse)
    monkeypatch.setattr(choice, "CanonicalSampler", refuse)


def squared(cores):
    return t2c.Squared(t2c.TensorTrain(cores)).to(DEVICE)
