"""Random variables, trees, layers, dtypes, gauges, scales and zero patterns, from one seed."""

import functools
import itertools
import math
import random
from typing import NamedTuple

import numpy as np
import torch

import tn2circ as t2c
from tests.properties import exact
from tests.reference import DTYPES
from tn2circ.layers import Hadamard, Kronecker, Sum
from tn2circ.leaves import Binomial, Gaussian, Hidden, Indicator, Polynomial, Spline, Table

NODES, WEIGHTS = np.polynomial.legendre.leggauss(6)
RULES = {
    "basis": (np.r_[NODES + 1, NODES + 3], np.r_[WEIGHTS, WEIGHTS]),  # two pieces of (0, 4)
    "gaussian": (np.arange(-40, 41) / 4, np.full(81, 1 / 4)),
}


class Twin(NamedTuple):
    """A circuit, and its exact values as (version, row, output)."""

    circuit: t2c.Circuit
    values: np.ndarray
    has_slopes: bool = True
    degree: int = 1  # the most leaves of one variable in a term


class World:
    """What the circuits of one case share."""

    def __init__(self, seed, device, *, is_long=False, is_deterministic=False):
        torch.manual_seed(seed)
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        pick, self.device, self.steps = self.pick, device, []
        self.is_long, self.is_deterministic = is_long, is_deterministic
        self.is_positive = is_deterministic or self.chance(0.25)
        self.dtype = pick(*(DTYPES[:2] if self.is_positive else DTYPES))
        self.eps = torch.finfo(self.dtype).eps
        self.scales = pick("none", "none", "gauge", "gauge", "layer", "entry")
        self.scales = self.scales if exact.WIDE_RANGE else "none"
        self.spread = pick(10, 30, 55) * (pick(1, 4) if self.eps < 1e-10 else 1)
        if is_long and self.scales != "gauge":
            self.spread = min(self.spread, 20)
        self.zeros = pick("none", "none", "some", "many", "diagonal")
        is_plain = self.scales == "none" and not self.is_positive
        self.at_zeros = 0.5 * is_plain  # elsewhere a zero's gradient is 0, or may overflow
        self.max_units = pick(2, 3, 4, 9, 19) if is_long else pick(2, 3, 3, 5)

        count = pick(66, 71) if is_long else self.random.randint(1, 6)
        self.kinds = [1] * count  # a number of states, or the name of a rule
        for k in self.random.sample(range(count), min(count, 6)):
            self.kinds[k] = pick(1, 2, 2, 2, 2, 3, 3, 4) if count > 3 else pick(1, 2, 3, 5, 9)
        if count < 5 and not is_deterministic and self.chance(0.35):
            rule = pick(*RULES)
            for k in self.random.sample(range(count), min(count, pick(1, 2))):
                self.kinds[k] = rule
            self.kinds = [k if k == rule else min(k, 3) for k in self.kinds]
        self.variables = list(range(count))
        self.legs = [Hidden(pick(1, 2, 3)) for _ in range(2 * self.chance(0.15))]
        self.legs = [] if self.is_positive else self.legs[: pick(1, 2)]
        self.hidden = {leg: count + k for k, leg in enumerate(self.legs)}
        self.kinds += [leg.num_units for leg in self.legs]
        self.grid = exact.Grid([RULES.get(k) or (np.arange(k), np.ones(k)) for k in self.kinds])

        order = self.variables[:]
        if self.chance(0.6):
            self.random.shuffle(order)
        for column in self.hidden.values():
            order.insert(self.random.randint(0, len(order)), column)
        self.is_chain = is_long or self.chance(0.4)
        self.tree = t2c.trees.chain(order) if self.is_chain else self._tree(order)

    def __repr__(self):
        names = ["dtype", "scales", "spread", "zeros", "is_positive", "is_chain", "legs"]
        shown = names if self.is_long else [*names, "kinds", "tree"]
        return ", ".join(f"{name}={getattr(self, name)}" for name in shown)

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def subset(self, items, most=None):
        items = sorted(items)
        return self.random.sample(
            items, self.random.randint(0, min(len(items), most or len(items)))
        )

    def twin(self, outputs=1, *, is_positive=False, has_legs=False):
        """Return a new circuit that is compatible with all others of this world."""
        tree = self._variant(self.tree, has_legs)
        is_real = is_positive or (not has_legs and self.chance(0.2))
        drawer = _Layers(self, is_positive or self.is_positive, is_real)
        top = drawer.layer(tree, outputs)
        log_scale = self.pick(0, 0, 0.3, *[-500, 500] * (exact.WIDE_RANGE and not self.at_zeros))
        values = exact.evaluate(top, self.grid, self.hidden, self.at_zeros)
        circuit = t2c.Circuit(top, log_scale=log_scale).to(self.device)
        return Twin(circuit, values * np.exp(np.longdouble(log_scale)))

    def _tree(self, variables):
        if len(variables) == 1:
            return variables[0]
        count = min(len(variables) - 1, self.pick(1, 1, 1, 2, 5))
        ends = [0, *sorted(self.random.sample(range(1, len(variables)), count)), len(variables)]
        return tuple(self._tree(variables[a:b]) for a, b in itertools.pairwise(ends))

    def _variant(self, tree, has_legs):
        """Return the tree with some nodes merged into their parents, which stays compatible."""
        if isinstance(tree, int):
            return tree if has_legs or tree in self.variables else ()
        children = []
        for child in (self._variant(child, has_legs) for child in tree):
            merges = isinstance(child, tuple) and not self.is_chain and self.chance(0.2)
            children += child if child == () or merges else [child]
        return children[0] if len(children) == 1 else tuple(children)


class _Layers:
    """Draws layers. Each unit has a gauge: a factor that the weights above it undo."""

    def __init__(self, world, is_positive, is_real):
        self.world, self.rng, self.is_positive = world, world.rng, is_positive
        self.dtype = world.dtype.to_real() if is_real else world.dtype
        self.is_train = world.is_chain and (world.is_long or world.chance(0.7))
        self.is_train |= world.is_deterministic
        self.has_tables = not world.is_deterministic and (not self.is_train or world.chance(0.3))
        self.rank = world.pick(0, world.random.randint(1, world.max_units))
        self.ties = world.scales == "none" and not world.is_deterministic and world.chance(0.3)
        self.made, self.arrays, self.gauges = {}, {}, {}

    def layer(self, tree, outputs=None):
        world = self.world
        if tree in self.made and world.chance(0.5):
            return self.made[tree]
        style = "sum" if self.is_train else world.pick("sum", "sum", "bare", "two terms")
        if isinstance(tree, int) and self.is_train and outputs is None:
            style = "bare"
        terms = [self._term(tree) for _ in range(1 + (style == "two terms"))]
        is_bare = style == "bare" and outputs is None
        self.made[tree] = terms[0] if is_bare else self._sum(terms, outputs, outputs is not None)
        return self.made[tree]

    def _term(self, tree):
        if isinstance(tree, int):
            return self._leaf(tree)
        world = self.world
        order = tree if self.is_train else world.random.sample(tree, len(tree))
        children = [self.layer(child) for child in order]
        if self.is_train and isinstance(tree[0], int) and not world.is_deterministic:
            children[0] = self._sum(children[:1])
        if self.is_train or (math.prod(c.num_units for c in children) <= 20 and world.chance(0.5)):
            gauge = functools.reduce(np.kron, [self.gauges[child] for child in children])
            return self._note(Kronecker(*children), gauge)
        units = min(child.num_units for child in children)
        children = [c if c.num_units == units else self._sum([c], units) for c in children]
        return self._note(Hadamard(*children), math.prod(self.gauges[c] for c in children))

    def _leaf(self, variable):
        world, kind = self.world, self.world.kinds[variable]
        units, real = world.random.randint(1, 3), self.dtype.to_real()
        if variable not in world.variables:
            leaf = world.legs[variable - len(world.variables)]
        elif kind == "gaussian":
            mean, std = torch.rand(2, units, dtype=real)
            leaf = Gaussian(variable, mean - 0.5, 1 + std[: world.pick(1, units)] / 8)
        elif kind == "basis":
            values = self._weight(gauge := self._gauge(units), np.ones(3)).T.contiguous()
            if self.is_positive or world.chance(0.5):
                return self._note(Spline(variable, values, (0, 4), degree=1), gauge)
            return self._note(Polynomial(variable, values, (0, 4)), gauge)
        elif not self.has_tables or world.chance(0.3):
            leaf = Indicator(variable, kind)
        elif not world.is_long and world.chance(0.15):
            leaf = Binomial(variable, kind, logits=torch.randn(units, dtype=real))
        else:
            values = self._weight(gauge := self._gauge(units), np.ones(kind))
            return self._note(Table(variable, values.T.contiguous()), gauge)
        return self._note(leaf, np.ones(leaf.num_units))

    def _sum(self, inputs, units=None, is_output=False):
        units = units or self.rank or self.world.random.randint(1, self.world.max_units)
        gauge = np.ones(units) if is_output else self._gauge(units)
        weight = self._weight(gauge, np.concatenate([self.gauges[layer] for layer in inputs]))
        return self._note(Sum(weight, *inputs), gauge)

    def _note(self, layer, gauge):
        self.gauges[layer] = gauge
        return layer

    def _gauge(self, units):
        spread = self.world.spread * (self.world.scales == "gauge")
        return self._phases(units) * np.ldexp(np.longdouble(1), self._exponents(spread, units))

    def _exponents(self, spread, shape=None):
        return self.rng.integers(-spread, spread + 1, shape)

    def _phases(self, shape):
        if self.is_positive:
            return np.ones(shape)
        turns = self.rng.random(shape)
        return np.exp(2j * np.pi * turns) if self.dtype.is_complex else np.sign(turns - 0.5)

    def _weight(self, outputs, inputs):
        world, shape = self.world, (len(outputs), len(inputs))
        if self.ties and shape in self.arrays and not world.is_long:
            return self.arrays[shape]
        values = (0.2 + self.rng.random(shape)) / (shape[1] if world.is_long else 1)
        if not world.is_long or world.chance(0.05):  # or else a long chain would cancel entirely
            values = values * self._phases(shape)
        rows, columns = np.indices(shape)
        is_diagonal = rows == columns * shape[0] // shape[1]
        if world.is_deterministic:
            values *= rows == self.rng.integers(shape[0] + (world.zeros != "none"), size=shape[1])
        elif world.zeros == "diagonal":
            values *= is_diagonal
        elif world.zeros != "none":
            is_kept = self.rng.random(shape) < (0.8 if world.zeros == "some" else 0.5)
            values *= is_kept | (is_diagonal & world.is_long)
        if world.scales in ("layer", "entry"):
            own = shape if world.scales == "entry" else None
            values = values * 2.0 ** self._exponents(world.spread, own)
        values = values * outputs[:, None] / inputs
        most = np.longdouble(2) ** (110 if world.eps > 1e-10 else 900)
        sizes = np.where(values == 0, 1, abs(values))
        values = values * (sizes.clip(1 / most, most) / sizes)
        values = values.astype(complex if self.dtype.is_complex else float)
        self.arrays[shape] = torch.from_numpy(values).to(self.dtype)
        return self.arrays[shape]
