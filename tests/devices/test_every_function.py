"""On a GPU each function gives the CPU's result, leaves it there, and does not wait per layer."""

import copy

import pytest
import torch

from tests.devices.jobs import CONTINUOUS, JOBS, MODELS
from tests.devices.stand_in import DEVICE, StandIn
from tests.reference import assert_near

# What each does next depends on a result: Newton's method, a search, an SVD or a layer's range.
WAITING = {
    *(
        f"{m}: {draw}"
        for m in CONTINUOUS
        if m != "gaussian"
        for draw in ("sample", "conditional sample")
    ),
    *(
        f"train: {job}"
        for job in ("mode", "compress", "from_dense", "entanglement_entropy", "sweep")
    ),
    *(
        f"tree: {job}"
        for job in ("to_tensor_train", "truncation", "to_tucker", "to_cp", "compress")
    ),
}
QUICK = ("tree: ", "train: gradient", "train: sample", "train: energy", "psd: sample", "hmm: cond")


def names(chosen):
    slow = pytest.mark.long
    return [pytest.param(name, marks=() if name.startswith(QUICK) else slow) for name in chosen]


def tensors(result):
    return [result] if torch.is_tensor(result) else result


@pytest.mark.parametrize("name", names(JOBS))
def test_it_gives_what_the_cpu_gives(name, gpu):
    twin = MODELS[name.partition(":")[0]](4)
    model = copy.deepcopy(twin).to(gpu)
    for actual, expected in zip(*(tensors(JOBS[name](p)) for p in (model, twin)), strict=True):
        assert (actual.device, actual.dtype) == (gpu, expected.dtype)
        # Samplers differ by device, and the contract tests what they draw.
        if not any(word in name for word in ("sample", "measure", "estimate")):
            assert_near(actual, expected.detach())


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in does the counting")
@pytest.mark.parametrize("name", names(job for job in JOBS if job not in WAITING))
def test_more_layers_bring_no_more_waits(name):
    waits = []
    for n in (4, 9):
        with StandIn() as stand_in:
            model = MODELS[name.partition(":")[0]](n).to(DEVICE)
            JOBS[name](model)
            for parameter in model.parameters():  # only the plans stay valid
                parameter.data.mul_(1.01)
            stand_in.waits.clear()
            JOBS[name](model)
        waits.append(stand_in.waits)
    assert max((waits[1] - waits[0]).values(), default=0) < 4, waits[1] - waits[0]
