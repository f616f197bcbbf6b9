"""Measurements of every site, in bases that differ from row to row."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, check_axes, common_dtype
from tn2circ.circuit import Circuit
from tn2circ.circuit.batches import broadcast, name_row
from tn2circ.convert.sources import Source
from tn2circ.engine.sampling.unconditional import CanonicalSampler
from tn2circ.engine.store import Snapshot
from tn2circ.graph.expressions import Base, Expression
from tn2circ.graph.nodes import Node, OneHot, Operand, append, einsum_node, rewrite
from tn2circ.limits import computing_on
from tn2circ.models.evidence import read_evidence
from tn2circ.models.masses import Masses
from tn2circ.physics.operators import for_each_site, pauli_bases, read_arrays
from tn2circ.physics.states import Place, State, at_most_one, dtype_of, weight_at

_LETTERS = "XYZ"


def log_likelihood(
    state: Source, bases: ArrayLike, outcomes: ArrayLike, *, vectors: ArrayLike = None
) -> Tensor:
    """Return the log probability of each row's outcomes given its bases, as (*batch,).

    It is differentiable, and costs what `log_prob` does.

    Args:
        bases: (*batch, site), the number of each site's basis. For the default `vectors` they
            may be letters, or a string such as "XZZY" for each row.
        outcomes: (*batch, site), with NaN for a site that was not measured.
        vectors: (basis, state, outcome), or a mapping with that for each site. Each basis has
            its kets as columns. The default is `pauli_bases()`.
    """
    state = State(state)
    bras, bases = _read_bases(state, bases, vectors)
    counts = _by_column(state, [bra.shape[1] for bra in bras])
    outcomes = _read_numbers(state, outcomes, "outcomes", counts, allows_missing=True)
    broadcast("`outcomes`", outcomes.shape, bases.shape)
    storage, places = state.with_arrays(bras)
    rotated = Circuit.derive(state.prepared(_rotated, places), [state.circuit])
    rotated.storage = storage
    evidence = read_evidence(rotated, bases * counts + outcomes, None, None)
    # A missing site is summed over its bases as well, each of which gives the same mass.
    repeats = evidence.x.isnan().double() @ _by_column(state, [*map(len, bras)]).double().log()
    log_masses = Masses(rotated, is_squared=True).log_masses(evidence) - repeats
    log_probs = at_most_one(log_masses - state.norm().log_abs())
    return log_probs.reshape(evidence.batch).to(dtype_of(storage).to_real())


@torch.no_grad()
def measure(
    state: Source,
    bases: ArrayLike,
    *,
    vectors: ArrayLike = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Return an exact draw of the outcomes for each row of bases, as int64 (*batch, site).

    The arguments are those of `log_likelihood`. A row costs what a plain sample does.
    """
    state = State(state)
    bras, bases = _read_bases(state, bases, vectors)
    state.norm()
    rows = bases.reshape(-1, bases.shape[-1])
    dtype = common_dtype([state.circuit.dtype, *(bra.dtype for bra in bras)])
    tables = dict(zip(state.num_states, bras, strict=True))
    outcomes = torch.zeros_like(rows)

    def bras_of(part: slice, site: int) -> Tensor:
        return tables[site][rows[part, site]].to(dtype)

    def prepare() -> tuple[CanonicalSampler, Snapshot]:
        promoted = state.with_arrays([bras[0].new_zeros(1, 1, dtype=dtype)])[0].snapshot()
        return CanonicalSampler(state.expression, promoted), promoted

    with computing_on(rows.device):
        sampler, snapshot = state.circuit.snapshot().memo(
            (measure, dtype), prepare, state.expression
        )
        sampler.fill(outcomes, snapshot, generator, bras_of)
    return outcomes.view(bases.shape)


def _rotated(state: Expression, places: tuple[Place, ...]) -> Expression:
    """Return the amplitude of variables whose states are (basis, outcome)."""
    tables = dict(zip(state.num_states, places, strict=True))
    nodes: list[Node] = []

    def rotate(_: int, node: Node) -> Node:
        if node.variable not in tables:
            return node
        sizes = tables[node.index][2:]
        indicator = Operand(append(nodes, Node(OneHot(sizes[0]), (), node.index)), (0,))
        table = Operand(append(nodes, weight_at(tables[node.index])), (0, 1))
        return einsum_node([indicator, table], (1,), sizes)

    rewrite(state.graph, nodes, rotate)
    rotated = Base(nodes, {**{site: place[2] for site, place in tables.items()}, **state.hidden})
    rotated.columns = state.columns
    return rotated


def _read_bases(state: State, bases: ArrayLike, vectors: ArrayLike) -> tuple[list[Tensor], Tensor]:
    """Return each site's bras (basis, outcome, state), and the rows' bases as integers."""
    sites, is_pauli = state.sites(), vectors is None
    if isinstance(bases, int):
        raise TypeError(
            f"`bases` is the number {bases}, but needs a row for each shot, with a basis for each "
            f'site: for example `["Z" * {len(sites)}] * {bases}`.'
        )
    vectors = pauli_bases(dtype=state.circuit.dtype) if is_pauli else vectors
    names = [f"`vectors` of site {site}" for site in sites]
    kets = read_arrays(for_each_site(vectors, sites, "vectors"), names, state)
    _check_vectors(dict(zip(kets[::-1], names[::-1], strict=True)))
    for site, own in zip(sites, kets, strict=True):
        if (size := own.shape[1]) != state.num_states[site]:
            raise ValueError(
                f"Site {site} has {state.num_states[site]} states, but "
                f"{'the Pauli bases' if is_pauli else 'its `vectors`'} have {size}. "
                "Pass `vectors` as (basis, state, outcome), or a mapping with those of each site."
            )
    bras = list(map(functools.cache(torch.adjoint), kets))
    if is_pauli and not isinstance(bases, Tensor):
        bases = _spell(bases, state.circuit.columns.count)
    counts = _by_column(state, [len(bra) for bra in bras])
    return bras, _read_numbers(state, bases, "bases", counts, allows_missing=False).long()


def _check_vectors(names: dict[Tensor, str]) -> None:
    errors = []
    for kets, name in names.items():
        check_axes(kets := kets.detach(), name, "basis", "state", "outcome")
        eye = torch.eye(kets.shape[1], device=kets.device)
        errors.append((kets @ kets.mH - eye).abs().amax((1, 2)))
    if torch.cat(errors).max() > 1e-5:
        worst, name = max(zip(errors, names.values(), strict=True), key=lambda pair: pair[0].max())
        raise ValueError(
            f"In {name}, the projectors of basis {int(worst.argmax())} miss the identity by "
            f"{worst.max():.2g}, so its probabilities would not sum to 1. Give each basis "
            "orthonormal columns, to at least six digits."
        )


def _spell(bases: ArrayLike, num_sites: int) -> ArrayLike:
    """Return letters as the numbers of Pauli bases, and anything else as it is."""
    try:
        words = np.asarray(bases)
    except ValueError:
        return bases  # it is ragged, which its reader reports
    if words.dtype.kind not in "SUO":
        return words
    words = np.array(words.astype(str).tolist())  # no wider than its longest word
    letters = words[..., None].view("U1")
    if letters.shape[-2:] == (num_sites, 1):
        letters = letters[..., 0]
    numbers = np.full(letters.shape, -1)
    for number, letter in enumerate(_LETTERS):
        numbers[(letters == letter) | (letters == letter.lower())] = number
    for letter in letters[numbers < 0][:1].tolist():
        raise ValueError(
            f"`bases` holds {repr(letter) if letter else 'a row that is too short'}. Give one of "
            f"the letters X, Y and Z for each of the {num_sites} sites, and nothing between them."
        )
    return numbers


def _by_column(state: State, counts: Sequence[int]) -> Tensor:
    """Return a count for each site as one for each column, with 1 outside the scope."""
    result = torch.ones(state.circuit.columns.count, dtype=torch.long, device=state.circuit.device)
    result[list(state.num_states)] = result.new_tensor(counts)
    return result


def _read_numbers(
    state: State, array: ArrayLike, name: str, counts: Tensor, allows_missing: bool
) -> Tensor:
    """Return checked rows, with 0 outside the scope."""
    columns, device = state.circuit.columns, state.circuit.device
    rows = columns.shaped(array, f"`{name}`").detach().to(device)[..., : columns.count]
    rows = rows.where(columns.in_scope(device), 0)
    is_valid = (rows >= 0) & (rows < counts) & (rows == rows.floor())
    is_valid = (is_valid | rows.isnan() if allows_missing else is_valid).view(-1, columns.count)
    for row, site in (~is_valid).nonzero()[:1].tolist():
        raise ValueError(
            f"In {name_row(row, rows.shape[:-1])} of `{name}`, site {site} has "
            f"{rows.reshape(-1, columns.count)[row, site].item()}. Give it a whole number from 0 "
            f"to {int(counts[site]) - 1}{', not an eigenvalue' * allows_missing}."
        )
    return rows
