"""Random circuits, through random operators and conversions, against dense enumeration.

A case is its seed and its route. `pytest --hypothesis-profile=long` draws many more.
"""

import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tn2circ as t2c
from tests.properties import checks, operations, states
from tests.properties.draws import Twin, World
from tests.properties.exact import SLOPE_TERMS, TERMS, VALUE
from tn2circ.models import masses

CPU = torch.device("cpu")


def seeds(share):
    count = max(1, int(share * settings().max_examples))
    return lambda test: settings(max_examples=count)(given(seed=st.integers(0, 2**32))(test))


@contextlib.contextmanager
def world_of(seed, device, **options):
    world = World(seed, device, **options)
    budget = world.pick(2**27, 2**27, 2**27, 2**21, 2**18, 2**14)
    world.steps.append(f"budget {budget}")
    world.num_samples = 600 if budget > 2**20 else 100
    try:
        with t2c.memory_budget(budget), np.errstate(all="ignore"):
            yield world
    except Exception as error:
        error.add_note(f"Seed {seed}: {world}; {', '.join(world.steps)}")
        raise


def model_of(world, twin):
    """Return a model of some kind, and its exact mass."""
    circuit, has_legs = twin.circuit, bool(twin.circuit.expression.hidden)
    is_mass = circuit.num_outputs == 1 and not has_legs and circuit.is_monotone
    is_mass &= world.is_positive
    is_mass |= circuit.expression.is_mass
    if is_mass and (twin.degree > 1 or world.chance(0.7)):
        return t2c.Monotone(circuit), twin.values[..., 0].real
    if circuit.is_structured and (twin.degree == 1 or world.max_units < 4):
        return t2c.Squared(circuit), operations.mass_of(world, twin)[..., 0]
    return None, None


def check_models(world, twin):
    model, mass = model_of(world, twin)
    if model is None:
        return
    world.steps.append(type(model).__name__)
    is_whole = twin.has_slopes and twin.degree == 1 and model.circuit.scope == set(world.variables)
    variant = world.pick("constrained", "mixture", *["plain"] * 6)
    if is_whole and variant != "plain" and world.max_units < 5:
        world.steps.append(variant)
        world.at_zeros, has_slopes = 0, not world.at_zeros
        other = world.twin(is_positive=True)
        twin, factor = twin._replace(has_slopes=has_slopes), other.values[..., 0]
        totals = [world.grid.integrate(m, world.variables) for m in (mass, factor, mass * factor)]
        if not all(checks.is_sound(world, total).all() for total in totals):
            return
        if variant == "constrained":
            model, mass = model.constrain(other.circuit), mass * factor
        else:
            model = t2c.Mixture([model, t2c.Monotone(other.circuit)], [1, 3])
            mass = (mass / totals[0][VALUE] + 3 * factor / totals[1][VALUE]) / 4
            mass[TERMS] *= totals[0][TERMS] / totals[0][VALUE]
            twin = twin._replace(has_slopes=False)
    if world.chance(0.1):
        model = operations.reloaded(model).to(world.device)
    checks.check_model(world, model, mass, twin.has_slopes)


def check_case(seed, device=CPU, is_long=False):
    with world_of(seed, device, is_long=is_long) as world:
        twin = world.twin(world.pick(1, 1, 1, 2, 3), has_legs=True)
        for _ in range(world.pick(0, 0, 0, 1) if is_long else world.pick(0, 1, 1, 2, 3)):
            operation = world.pick(*operations.OPERATIONS)
            if world.max_units < 9 or operation not in (operations.multiply, operations.square):
                world.steps.append(operation.__name__)
                twin = operation(world, twin) or twin
        if not twin.circuit.expression.hidden:
            checks.check_values(world, twin)
        if not (world.chance(0.3) and states.check_state(world, twin)):
            check_models(world, twin)


def check_calculus(seed, device=CPU):
    with world_of(seed, device, is_deterministic=True) as world:
        a, b = world.twin(), world.twin()
        assert a.circuit.is_deterministic
        name, alpha = world.pick("power", "quotient", "log"), world.pick(-1, 0.5, 1.5, 2)
        world.steps.append(f"{name} {alpha}")
        support = np.where(a.values == 0, np.nan, a.values)
        if name == "power":
            circuit, values = t2c.power(a.circuit, alpha), support**alpha
        elif name == "quotient":
            circuit, values = t2c.quotient(b.circuit, a.circuit), b.values / support
        else:
            circuit, values = t2c.log(a.circuit), np.log(support)
            sizes = abs(a.circuit.log_scale) + 2 * len(world.variables) * (1 + 2 * world.spread)
            values[[TERMS, SLOPE_TERMS]] = sizes + 0 * support[VALUE]
        twin = Twin(circuit, np.nan_to_num(values))
        if name != "log":  # the logarithm of each weight is rounded before it is raised
            twin.values[[TERMS, SLOPE_TERMS]] *= 4
        for _ in range(world.pick(0, 1, 2)):
            operation = world.pick(operations.integrate, operations.reload, operations.duplicate)
            world.steps.append(operation.__name__)
            twin = operation(world, twin)
        checks.check_values(world, twin)
        if name != "log":
            check_models(world, twin._replace(degree=2))


@seeds(0.2)
def test_small_circuits(route, monkeypatch, seed):
    if route != "short":  # which also stands for the one plan that serves every mask
        monkeypatch.setattr(masses, "_PLANNING_WORK", 0)
    check_case(seed)


@pytest.mark.long
@seeds(0.1)
def test_on_a_gpu(gpu, seed):
    check_case(seed, gpu)


@seeds(0.1)
def test_long_chains(seed):
    check_case(seed, is_long=True)


@pytest.mark.parametrize("route", ["plan"], indirect=True)
@seeds(0.3)
def test_powers_quotients_and_logarithms(route, seed):
    check_calculus(seed)
