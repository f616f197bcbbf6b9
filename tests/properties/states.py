"""The physics functions against density matrices made by enumeration."""

import math

import numpy as np
import torch

from tests.properties import checks
from tests.properties.draws import RULES
from tests.properties.exact import TERMS, VALUE, long
from tn2circ import physics


def density(world, values, sites):
    """Return (version, ket, bra), not normalised."""
    rest = [k for k in range(len(world.kinds)) if k not in sites]
    order = np.lexsort(world.grid.states[:, sites + rest].T[::-1])
    matrix = values[:, order].reshape(5, math.prod(world.grid.sizes[k] for k in sites), -1)
    return matrix @ matrix.conj().mT


def check_state(world, twin):
    """Return False if the circuit is no state that is worth checking."""
    state, values, sizes = twin.circuit, twin.values, world.grid.sizes
    is_whole = state.scope == set(world.variables) and state.is_structured
    if not is_whole or twin.degree > 1 or RULES.keys() & set(world.kinds):
        return False
    norm = density(world, values, []).real[:, 0]
    if not checks.is_sound(world, norm).all():
        return False
    terms = (norm[TERMS] / norm[VALUE]).item()
    varied = [k for k in world.variables if sizes[k] > 1] or [0]
    sites = world.random.sample(varied, min(len(varied), world.pick(1, 2, 2, 3)))
    world.steps.append(f"physics on {sites}")
    rho = density(world, values, sites)
    matrix = physics.reduced_density_matrix(state, sites)
    checks.assert_close(world, long(matrix), rho[VALUE] / norm[VALUE], terms, "density matrix")
    if twin.has_slopes and rho[VALUE, 0, 0].real > 1e-6 * norm[VALUE]:
        ratio = [rho[:, 0, :1].real, norm]
        checks.check_slope(world, state, matrix[0, :1].real.log(), ratio, "density matrix")

    operators = {k: torch.randn(sizes[k], sizes[k], dtype=world.dtype) for k in sites}
    for chosen, found in [
        (sites, physics.expectation(state, operators)),
        (sites[:1], physics.local_expectations(state, operators, sites=sites)[0]),
        (
            sites[:2],
            physics.correlations(state, operators, sites=sites)[0, -1 if len(sites) < 2 else 1],
        ),
    ][: 2 + (len(sites) > 1)]:
        operator = np.ones((1, 1))
        for k in chosen:
            operator = np.kron(operator, long(operators[k]))
        expected = np.trace(density(world, values, chosen)[VALUE] @ operator) / norm[VALUE, 0]
        checks.assert_close(world, long(found), expected, terms * abs(operator).max(), "operator")

    if state.num_outputs == 1 and not world.legs:
        check_pure(world, twin, norm, terms)
    return True


def check_pure(world, twin, norm, terms):
    cut = world.random.randint(0, len(world.variables))
    rows = math.prod(world.grid.sizes[:cut])
    matrix = (twin.values[VALUE].reshape(rows, -1) / np.sqrt(norm[VALUE])).astype(complex)
    purity = (np.linalg.svdvals(matrix) ** 4).sum()
    found = long(physics.entanglement_spectrum(twin.circuit, cut).square().sum())
    checks.assert_close(world, found, purity, terms, "spectrum")

    other = world.twin()
    inner = (twin.values.conj() * other.values).sum((1, 2))[:, None]
    phase, log_abs = (part[None] for part in physics.overlap(twin.circuit, other.circuit))
    if twin.has_slopes:  # or a conversion may have changed its tree, and so costs an SVD here
        checks.assert_logs(world, log_abs, inner[VALUE], inner[TERMS].real, "overlap", long(phase))
