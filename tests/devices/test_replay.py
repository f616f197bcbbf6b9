"""CUDA graphs give what plain launches give. Without CUDA, the stand-in records and replays."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

import tn2circ as t2c
from tests.devices import jobs, stand_in
from tests.reference import assert_near
from tn2circ.engine import replay


class StandInGraph:
    """Like a CUDA graph, it runs nothing on the host, and writes where the capture wrote.

    A replay spoils what the last one in its memory pool has written.
    """

    def pool(self):
        return self.written

    @contextlib.contextmanager
    def capture(self, pool=None, stream=None, **options):
        mode, self.written = _get_current_dispatch_mode(), [] if pool is None else pool
        mode.recording = self.operations = []
        try:
            yield
        finally:
            mode.recording = None

    def replay(self):
        while self.written:
            stand_in.run(stand_in.spoil, (self.written.pop(),), {})
        for func, args, kwargs, result in self.operations:
            new = stand_in.tensors_in([stand_in.run(func, args, kwargs)])
            for target, values in zip(stand_in.tensors_in([result]), new, strict=True):
                stand_in.run(torch.ops.aten.copy_.default, (target.data, values), {})
                self.written.append(target.data)


@pytest.fixture
def replays(gpu, monkeypatch):
    """Count the replays."""
    if gpu.type != "cuda":
        monkeypatch.setattr(replay, "_DEVICE_TYPE", gpu.type)
        graph = mock.create_autospec(torch.cuda.graph, side_effect=StandInGraph.capture)
        monkeypatch.setattr(torch.cuda, "graph", graph)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", StandInGraph)
        for name in ("Stream", "current_stream"):
            monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
        monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    kind = torch.cuda.CUDAGraph
    with mock.patch.object(kind, "replay", autospec=True, side_effect=kind.replay) as counter:
        yield counter


def answers(model, x):
    observed = jobs.mask(model)
    log_probs = model.log_prob(x) + model.log_prob(x, observed)
    draws = model.sample(1, x, observed, generator=jobs.seeded()).double()
    return [*jobs.with_gradients(model, log_probs), *model.moments(x, observed), draws]


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("tree", "spline") else pytest.param(name, marks=pytest.mark.long)
        for name in jobs.MODELS
    ],
)
def test_a_replay_follows_new_rows_and_parameters(name, gpu, replays, monkeypatch):
    monkeypatch.setattr(replay, "_PLAIN_CALLS", 0)
    twin = jobs.MODELS[name](3)
    model, x = copy.deepcopy(twin).to(gpu), jobs.rows(twin)
    with t2c.gpu_kernels():
        first = answers(model, x)
        expected, count = answers(twin, x), replays.call_count
        for own, parameter in zip(model.parameters(), twin.parameters(), strict=True):
            own.data.copy_(parameter.data.mul_(1 + torch.rand(parameter.shape) / 4))
        second = answers(model, x.roll(1, 0))
    assert replays.call_count >= count + 6
    for actual, wanted in zip(first + second, expected + answers(twin, x.roll(1, 0)), strict=True):
        assert_near(actual, wanted)


def test_only_a_repeated_job_is_recorded_and_only_on_request(gpu, replays):
    circuit, x = jobs.MODELS["tree"](3).circuit.to(gpu), torch.tensor([0, 1, 1]).to(gpu)
    for _ in range(4):
        expected = circuit(x)
    with t2c.gpu_kernels():
        for count in (0, 0, 1, 2):
            with torch.inference_mode(count == 1):
                assert torch.equal(circuit(x), expected) and replays.call_count == count


def test_rows_that_a_replay_doubts_are_redone(gpu, replays, monkeypatch):
    monkeypatch.setattr(replay, "_PLAIN_CALLS", 0)
    factors = [[[1, 1], [1, 2.0**-600]]] * 2 + [[[1, 1], [2.0**-700, 1]]] * 2
    circuit = t2c.to_circuit(t2c.CP(factors)).to(gpu)
    with t2c.gpu_kernels():
        for x, log2 in (([0, 0, 0, 0], 1), ([1, 1, 1, 1], -1200)):
            log_abs, gradient = jobs.with_gradients(circuit, circuit.slog(x)[1])
            assert_near(log_abs, log2 * torch.tensor(2.0).double().log())
            assert_near((gradient * circuit.store.weights).sum(), 5)  # a degree for each factor
    assert replays.called
