"""Operators, conversions and copies, each applied to a circuit and to its exact values."""

import copy
import pickle
import tempfile
from pathlib import Path

import numpy as np

import tn2circ as t2c
from tests.properties import exact
from tests.properties.draws import RULES, Twin
from tests.properties.exact import TERMS


def multiply(world, a):
    if a.degree < 2 and a.circuit.num_outputs < 3 and a.has_slopes:
        a, b = world.pick(lambda *x: x, lambda *x: x[::-1])(a, world.twin(world.pick(1, 1, 2)))
        values = exact.kronecker(a.values, b.values)
        return Twin(t2c.multiply(a.circuit, b.circuit), values, True, a.degree + b.degree)
    return None


def add(world, a):
    lacks = set(world.variables) - a.circuit.scope
    if a.has_slopes and not lacks and not a.circuit.expression.hidden:
        b = a if world.chance(0.2) else world.twin(a.circuit.num_outputs)
        return a._replace(circuit=t2c.add(a.circuit, b.circuit), values=a.values + b.values)
    return None


def conjugate(world, a):
    return a._replace(circuit=t2c.conjugate(a.circuit), values=a.values.conj())


def square(world, a):
    if a.degree < 2 and a.circuit.is_structured:
        return Twin(t2c.square(a.circuit), mass_of(world, a), a.has_slopes, 2)
    return None


def mass_of(world, a):
    legs = world.hidden.values() if a.circuit.expression.hidden else ()
    return world.grid.integrate(exact.squared(a.values), legs)


def integrate(world, a):
    variables = world.subset(a.circuit.scope, world.pick(1, 2, None))
    values = world.grid.integrate(a.values, variables)
    return a._replace(circuit=t2c.integrate(a.circuit, variables), values=values)


def reload(world, a):
    return a._replace(circuit=reloaded(a.circuit).to(world.device))


def reloaded(obj, name="file.safetensors"):
    with tempfile.TemporaryDirectory() as folder:
        t2c.save(obj, Path(folder, name))
        return t2c.load(Path(folder, name))


def duplicate(world, a):
    clone = world.pick(copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c)))
    return a._replace(circuit=(clone if world.device.type == "cpu" else copy.deepcopy)(a.circuit))


def convert(world, a):
    circuit = a.circuit
    is_whole = circuit.scope == set(world.variables) and not RULES.keys() & set(world.kinds)
    if not is_whole or circuit.num_outputs > 1 or circuit.expression.hidden:
        return None
    targets = [t2c.to_tensor_train, t2c.to_tensor_ring, t2c.to_network]
    targets += [] if world.is_long else [t2c.to_cp, t2c.to_tucker]
    targets += [t2c.canonicalize, t2c.compress] * circuit.is_structured
    target, values = world.pick(*targets), a.values.copy()
    world.steps.append(target.__name__)
    try:
        result = target(circuit)
    except ValueError as error:
        if target in (t2c.to_cp, t2c.to_tucker) and "holds only" in str(error):
            return None
        raise
    if target in (t2c.canonicalize, t2c.compress):  # these are exact relative to the norm
        values[TERMS] = np.sqrt((values[TERMS] ** 2).sum())
    if world.chance(0.3):
        is_chain = isinstance(result, t2c.TensorTrain | t2c.TensorRing)
        result = reloaded(result, "cores.npz" if is_chain and world.chance(0.5) else "file")
    return Twin(t2c.to_circuit(result).to(world.device), values, has_slopes=False, degree=a.degree)


OPERATIONS = [multiply, add, conjugate, square, integrate, reload, duplicate, convert, convert]
