"""The stand-in finds what it is there to find."""

import pytest
import torch

from tests.devices.stand_in import DEVICE, StandIn
from tn2circ.arrays import check_finite


@pytest.mark.parametrize(
    "mistake",
    [
        lambda t: t + torch.ones(3),
        lambda t: torch.cat([t, torch.ones(1)]),
        lambda t: t.index_select(0, torch.tensor([1])),
        lambda t: torch.ones(3)[t.long()],
        lambda t: torch.ones(()).add_(t.sum()),
        lambda t: t.long() @ t.long(),
        lambda t: torch.rand(3, device=t.device, generator=torch.Generator()),
        lambda t: t.numpy(),
    ],
)
def test_it_refuses_what_cuda_refuses(mistake):
    mistake(torch.ones(3))
    with StandIn(), pytest.raises((RuntimeError, TypeError)):
        mistake(torch.ones(3, device=DEVICE))


def test_it_keeps_values_and_counts_the_waits_of_the_package():
    with StandIn() as stand_in:
        values = torch.tensor([1.0, 2, 4], device=DEVICE)
        values[[0]] = 3
        assert (values * torch.tensor(2))[[2, 0]].tolist() == [8, 6] and not stand_in.waits
        check_finite(values, "values")
    assert stand_in.waits.total() == 1
