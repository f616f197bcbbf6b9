"""Trains whose values are known in closed form."""

import torch

import tn2circ as t2c


def ones(n, d, value=1.0):
    return t2c.TensorTrain(torch.full((n, 1, d, 1), value))


def closed(cores):
    """Return the train of square cores between all-ones boundary vectors."""
    first, *middle, last = cores
    return t2c.TensorTrain([first.sum(0, keepdim=True), *middle, last.sum(2, keepdim=True)])


def diagonal(*per_state, dtype):
    return torch.diag_embed(torch.tensor(per_state, dtype=dtype)).transpose(0, 1)


def ghz(n, dtype=torch.float64):
    return closed([diagonal([1, 0], [0, 1], dtype=dtype)] * n)
