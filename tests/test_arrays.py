import pytest
import torch

import tn2circ as t2c

TRAIN, ANGLE = t2c.MPS([[1, 2]]), torch.ones((), requires_grad=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: t2c.physics.expectation(TRAIN, {0: [[ANGLE, 0], [0, 1]]}), "site 0 .*torch.stack"),
        (lambda: t2c.MPS([torch.eye(2).to_sparse()] * 2), "Core 0 is a sparse tensor"),
        (lambda: TRAIN.compress(2, None), "tol must be one finite real number, not None"),
    ],
)
def test_what_cannot_be_read_is_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()
