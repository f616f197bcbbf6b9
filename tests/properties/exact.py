"""Dense enumeration in numpy's long double, whose range holds products of extreme weights.

Every array has five versions on its first axis, and any sum or product acts on all at once.
"""

import functools
import math

import numpy as np
from scipy import special

from tests.reference import naive_basis
from tn2circ.layers import Hadamard, Kronecker, Sum
from tn2circ.leaves import Binomial, Gaussian, Hidden, Indicator, Table

# The value; the sum of its terms' sizes, to which accuracy is relative; the value a STEP ahead
# and behind along `direction`; and the sum of the sizes of the terms of that slope.
VALUE, TERMS, AHEAD, BEHIND, SLOPE_TERMS = range(5)
STEP = 2.0**-23
WIDE_RANGE = np.finfo(np.longdouble).maxexp > 10_000


def long(array):
    array = array.detach().cpu().numpy(force=True) if hasattr(array, "cpu") else np.asarray(array)
    return array.astype(np.clongdouble if np.iscomplexobj(array) else np.longdouble)


def direction(array, at_zeros):
    """Return a direction that depends on each entry alone, so that their layout does not matter."""
    seeds = 1000 * np.frexp(array.real + array.imag)[0].astype(float)
    factors = np.sin(seeds) + 1j * np.cos(3 * seeds) * (array.imag != 0)
    return np.where(array == 0, at_zeros, array * (factors if array.imag.any() else factors.real))


class Grid:
    """All joint values of some variables: the states, or the nodes of a quadrature rule.

    Attributes:
        states, x: (row, variable), the number of each one's value, and the value.
    """

    def __init__(self, rules):
        self.sizes = [len(points) for points, _ in rules]
        self.measures = [long(weights) for _, weights in rules]
        rows = np.arange(math.prod(self.sizes))
        self._strides = [math.prod(self.sizes[k + 1 :]) for k in range(len(rules))]
        self.states = rows[:, None] // self._strides % self.sizes
        self.x = np.stack([points[self.states[:, k]] for k, (points, _) in enumerate(rules)], 1)

    def integrate(self, values, variables):
        """Return (version, row, ...) values that no longer depend on these variables."""
        for k in (k for k in variables if self.sizes[k] > 1):
            rest = values[0, 0].size * self._strides[k]
            split = values.reshape(len(values), -1, self.sizes[k], rest)
            total = (split * self.measures[k][:, None]).sum(2, keepdims=True)
            values = np.broadcast_to(total, split.shape).reshape(values.shape)
        return values


def evaluate(output, grid, hidden, at_zeros):
    """Return a layer's units as (version, row, unit). `hidden` has the column of each such leg."""

    def versions(array):
        values = long(array.values)
        step = direction(values, at_zeros)
        moved = [values + STEP * step, values - STEP * step]
        return np.stack([values, abs(values), *moved, abs(values) + abs(step) * (values == 0)])

    def curved(function, *parameters):
        stacks = [versions(array)[[VALUE, VALUE, AHEAD, BEHIND, VALUE]] for array in parameters]
        return function(*(stack.reshape(5, 1, -1) for stack in stacks))

    @functools.cache
    def units(layer):
        inputs = [units(part) for part in layer.inputs]
        x = None if inputs else grid.x[:, hidden.get(layer) or layer.variable]
        match layer:
            case Sum():
                return np.concatenate(inputs, 2) @ versions(layer.weight).mT
            case Hadamard():
                return math.prod(inputs)
            case Kronecker():
                return functools.reduce(kronecker, inputs)
            case Indicator() | Hidden():
                return long([np.eye(layer.num_units)[x.astype(int)]] * 5)
            case Table():
                return versions(layer.values)[:, x.astype(int)]
            case Binomial():
                trials, hits = layer.family.num_states - 1, x[:, None]
                ways = special.comb(trials, hits).round()
                return curved(
                    lambda z: ways * np.exp(hits * z) / (1 + np.exp(z)) ** trials, *layer.parameters
                )
            case Gaussian():
                values = curved(functools.partial(normal, x[:, None]), *layer.parameters)
                values[SLOPE_TERMS] *= 1 + x[:, None] ** 2  # the slope by the std
                return values
        basis = long(naive_basis(layer, x))
        return np.stack([basis, abs(basis), basis, basis, abs(basis)]) @ versions(layer.values)

    return units(output)


def normal(x, mean, std):
    return np.exp(-(((x - mean) / std) ** 2) / 2) / std / np.sqrt(2 * np.pi)


def kronecker(a, b):
    return (a[..., None] * b[..., None, :]).reshape(*a.shape[:2], -1)


def squared(values):
    return (values * values.conj()).real.sum(2, keepdims=True)
