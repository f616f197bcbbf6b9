"""The upward and downward passes over a plan, in plain torch.

Rows start in the fastest arithmetic. Those that it cannot vouch for are redone
in double precision, and then with an exponent per unit.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tn2circ.engine.plan import Plan
from tn2circ.engine.replay import replayed
from tn2circ.engine.steps import Folds, Load, Run, Tier, Value, take
from tn2circ.engine.store import Snapshot
from tn2circ.limits import budget, check_size, chunks
from tn2circ.scaled import RowScaled, UnitScaled
from tn2circ.scaled.floats import double
from tn2circ.scaled.per_unit import finite

# A job with less work per step than this is bound by call overhead. Double precision is
# then free, and needs far fewer rescalings.
_SMALL_STEP, _SMALL_GPU_STEP = 2**20, 2**26
_WRITE_WORK = 16  # the multiply-adds that take as long as writing one number
_AGREEMENT = 1e-3  # of a single-precision Z, whose rounding adds up over thousands of layers
_CACHE_BYTES, _STEP_BYTES = 2**24, 2**21

# The steps' values for some rows. The downward pass computes missing ones again, a block at a time.
Trace = list[Value]


def forward(
    plan: Plan,
    snapshot: Snapshot,
    x: Tensor,
    is_double: bool = False,
    traces: list[Trace] | None = None,
) -> UnitScaled:
    """Return the outputs, (row, output). Without variables, `x` has one empty row.

    With new parameters, as in training, it adds a trace to `traces` if one covers all rows.
    """
    return _forward(plan, snapshot, x, choose_tiers(plan, snapshot, len(x), is_double), traces)


class Request(NamedTuple):
    """What a downward pass is for.

    Attributes:
        adjoint: of the outputs, (row, output).
        commit: takes what a run has found since the last time, and its row numbers.
        exact: outputs without rows, in double precision. A large pass is in single precision
            if that gives about the same, and so shows that little cancels.
    """

    adjoint: UnitScaled
    commit: Callable[[Run, Tensor], None]
    is_double: bool = False
    wants_x: bool = False
    exact: UnitScaled | None = None


def backward(
    plan: Plan, snapshot: Snapshot, x: Tensor, request: Request, trace: Trace | None = None
) -> None:
    """Run the downward pass, which uses up the `trace`."""
    if not plan.steps[-1].has_gradient:
        return
    is_double = request.is_double or (request.exact is not None and _is_small(plan, snapshot))
    tiers = choose_tiers(plan, snapshot, len(x), is_double)
    rows = torch.arange(len(x), device=x.device)
    if plan.commits_once and trace is None and _fits(plan, tiers[0], len(x)):
        name = tiers[0], request.wants_x, request.exact is None
        seeds = [t for v in (request.adjoint, request.exact) if v for t in (v.mantissa, v.exponent)]
        both_passes = functools.partial(_both_passes, plan, tiers[0], request.wants_x)
        if (run := replayed(plan, name, both_passes, snapshot, x, *seeds)) and not run.doubts[0]:
            request.commit(run, rows)
            return
    # Each task has some rows, and the blocks whose findings for them are not yet committed.
    tasks = [(rows, set(range(len(plan.blocks))))]
    for tier in tiers:
        pending = [
            (rows[part], blocks)
            for rows, blocks in tasks
            for part in split_rows(plan, tier, len(rows), x.device, for_gradients=True)
        ]
        tasks = []
        while pending:
            rows, blocks = pending.pop()
            run = Run(snapshot, tier, x[rows], request.wants_x)
            values, trace = trace or _trace(plan, run), None
            if (doubt := _doubtful_rows(values[-1], tier, request.exact)).any():
                tasks.append((rows[doubt], blocks))
                pending += [] if doubt.all() else [(rows[~doubt], blocks)]
            elif blocks := _commit_blocks(plan, run, values, request, rows, blocks):
                tasks.append((rows, blocks))
        # Rows that owe the same blocks go on together.
        merged: dict[frozenset[int], list[Tensor]] = {}
        for rows, blocks in tasks:
            merged.setdefault(frozenset(blocks), []).append(rows)
        tasks = [(torch.cat(parts), set(blocks)) for blocks, parts in merged.items()]


def add_gradients(gradients: Sequence[Tensor], run: Run, rows: Tensor) -> None:
    """Add to `gradients`, which are like the snapshot's flats, and then perhaps like `x`."""
    for update in run.updates:
        update(gradients[: len(run.snapshot.flats)])
    for columns, gradient in run.x_gradients:
        entries = (rows[:, None], columns)
        gradients[-1].index_put_(entries, gradient.to(run.x.dtype), accumulate=True)


def choose_tiers(plan: Plan, snapshot: Snapshot, num_rows: int, is_double: bool) -> list[Tier]:
    wide = double(snapshot.dtype)
    tiers = [Tier(RowScaled, wide), Tier(UnitScaled, wide)]
    if is_double or wide == snapshot.dtype:
        return tiers
    pairs = zip(plan.num_operations, plan.num_numbers, strict=True)
    shared, per_row = (operations + _WRITE_WORK * numbers for operations, numbers in pairs)
    small_step = _SMALL_STEP if snapshot.device.type == "cpu" else _SMALL_GPU_STEP
    is_small = shared + num_rows * per_row < small_step * len(plan.steps)
    return tiers if is_small else [Tier(RowScaled, snapshot.dtype), *tiers]


def split_rows(
    plan: Plan, tier: Tier, num_rows: int, device: torch.device, for_gradients: bool
) -> list[slice]:
    shared, per_row = plan.num_values[for_gradients]
    check_size("Evaluating this circuit", [shared + per_row], tier.itemsize, "Use fewer units.")
    row_bytes = max(1, 2 * per_row * tier.itemsize)
    if for_gradients:  # each chunk makes a gradient of every weight, so there should be few
        return chunks(num_rows, row_bytes)
    # Rows that stay in the cache are faster, as long as they outweigh the calls and the weights.
    num_steps, weights = len(plan.row_steps) // len(plan.blocks), plan.num_weights * tier.itemsize
    cached = max(_CACHE_BYTES, _STEP_BYTES * num_steps, 4 * weights)
    is_free = device.type != "cpu" or (len(plan.blocks) > 1 and num_rows <= 2 * plan.num_rows)
    return chunks(num_rows, row_bytes, num_rows if is_free else cached // row_bytes)


def _forward(
    plan: Plan, snapshot: Snapshot, x: Tensor, tiers: list[Tier], traces: list[Trace] | None = None
) -> UnitScaled:
    upward = functools.partial(_upward, plan, tiers[0])
    if found := replayed(plan, tiers[0], upward, snapshot, x):
        result, doubt, trace = found[0].move(torch.clone), *found[1:]
    else:
        result, doubt, trace = upward(snapshot, x, expects_backward=traces is not None)
    if doubt.any():
        redone = _forward(plan, snapshot, x[doubt := doubt.nonzero()[:, 0]], tiers[1:])
        result.mantissa[doubt], result.exponent[doubt] = redone.mantissa, redone.exponent
    elif trace and traces is not None:
        traces.append(trace)
    return result


def _upward(
    plan: Plan, tier: Tier, snapshot: Snapshot, x: Tensor, expects_backward: bool = False
) -> tuple[UnitScaled, Tensor, Trace | None]:
    """Return the outputs, which rows are doubtful, and perhaps a trace. It waits for no device."""
    results, doubts = [], []
    parts = split_rows(plan, tier, len(x), x.device, for_gradients=False)
    # What crosses blocks is left for the downward pass, unless it is large and may go unused.
    is_kept = plan.num_numbers[0] * tier.itemsize <= budget() // 2
    is_kept |= expects_backward and tier.dtype == snapshot.dtype
    is_traced = expects_backward and len(parts) == 1 and _fits(plan, tier, len(x))
    is_traced &= bool(plan.row_steps) or _is_small(plan, snapshot)
    kept = plan.kept(len(x), _room(snapshot, tier)) if is_traced else set()
    run = Run(snapshot, tier, x[:1], hands_over=expects_backward and not is_kept)
    shared, is_new = _shared(plan, run, kept, is_kept)
    kept = kept if is_new else set()
    for rows in parts:
        values = _run(plan, Run(snapshot, tier, x[rows]), list(shared), plan.row_steps, kept)
        result, doubt = values[-1].to_units()
        results.append(result[0])
        doubts.append(doubt)
    return UnitScaled.cat(results), torch.cat(doubts), values if kept else None


def _both_passes(
    plan: Plan, tier: Tier, wants_x: bool, snapshot: Snapshot, x: Tensor, *seeds: Tensor
) -> Run:
    """Return a run with all its findings, and one doubt for them all. It waits for no device."""
    run, exact = Run(snapshot, tier, x, wants_x), UnitScaled(*seeds[2:]) if seeds[2:] else None
    values = _trace(plan, run)
    run.doubts.append(_doubtful_rows(values[-1], tier, exact).any())
    for _ in _descend(plan, run, values, UnitScaled(*seeds[:2]), 0):
        pass
    run.doubts = [torch.stack(run.doubts).any()]
    return run


def _room(snapshot: Snapshot, tier: Tier) -> int:
    """Return how many numbers a trace may keep: half the budget, or as many as the weights."""
    return max(budget() // (2 * tier.itemsize), sum(map(len, snapshot.weights)))


def _fits(plan: Plan, tier: Tier, num_rows: int) -> bool:
    """Return whether the downward pass would take these rows at once."""
    return 2 * num_rows * plan.num_values[True][1] * tier.itemsize <= budget()


def _is_small(plan: Plan, snapshot: Snapshot) -> bool:
    """Return whether a plan without rows gains nothing by a downward pass in single precision."""
    wide = double(snapshot.dtype)
    return wide == snapshot.dtype or plan.num_numbers[0] * wide.itemsize <= budget() // 2


def _doubtful_rows(outputs: Value, tier: Tier, exact: UnitScaled | None) -> Tensor:
    found, doubt = outputs.to_units()
    if exact is None or tier.dtype == double(tier.dtype):
        return doubt
    top = finite(found[0].exponent.maximum(exact.exponent).amax(1, keepdim=True))
    return doubt | ((found[0].relative_to(top) - exact.relative_to(top)).abs().amax(1) > _AGREEMENT)


def _shared(plan: Plan, run: Run, kept: set[int], for_gradients: bool) -> tuple[list[Value], bool]:
    """Return the values that all rows share, and whether they had to be computed."""
    fresh, lasting = list[Value](), plan.lasting[for_gradients or bool(kept)]

    def compute() -> list[Value]:
        fresh.extend([None] * len(plan.steps))
        _run(plan, run, fresh, plan.shared_steps, lasting | kept)
        return [value if k in lasting else None for k, value in enumerate(fresh)]

    key = run.tier, len(lasting)
    known = compute() if plan.shares_x else run.snapshot.memo(key, compute, plan)
    return fresh or list(known), bool(fresh)


def _trace(plan: Plan, run: Run) -> Trace:
    kept = plan.kept(len(run.x), _room(run.snapshot, run.tier))
    return _run(plan, run, _shared(plan, run, kept, True)[0], plan.row_steps, kept)


def _run(
    plan: Plan, run: Run, values: list[Value], part: Iterable[int], kept: Collection[int]
) -> list[Value]:
    for k in part:
        values[k] = plan.steps[k].forward(run, values)
        for released in plan.releases[k]:
            if released not in kept:
                values[released] = None
    return values


def _commit_blocks(
    plan: Plan, run: Run, values: Trace, request: Request, rows: Tensor, blocks: set[int]
) -> set[int]:
    """Commit what these blocks find, and return those whose findings were doubtful."""
    uncommitted, failed, first = set(), set(), min(blocks)
    for number in _descend(plan, run, values, request.adjoint[rows], first):
        uncommitted.add(number)
        if plan.commits_once and number > first:
            continue
        if run.doubts and torch.stack(run.doubts).any():
            failed |= uncommitted & blocks
        elif uncommitted <= blocks:
            request.commit(run, rows)
        uncommitted.clear()
        run.forget()
    return failed


def _descend(plan: Plan, run: Run, values: Trace, adjoint: UnitScaled, first: int) -> Iterator[int]:
    """Add each block's findings to the run and yield its number, from the last to `first`."""
    # Adjoints are scaled numbers too. As plain floats, that of a unit which happens to be
    # zero can overflow, and would turn its neighbours' gradients into NaN.
    seed = run.tier.numbers.of_units(adjoint[None], run.tier.dtype)
    arriving: dict[int, list[tuple[Folds | None, Value]]] = {len(values) - 1: [(None, seed)]}
    for number in reversed(range(first, len(plan.blocks))):
        block = plan.blocks[number]
        _run(plan, run, values, [k for k in block if values[k] is None], range(len(values)))
        for k in reversed(block):
            if k in arriving and not isinstance(plan.steps[k], Load):
                _send_adjoints(plan, k, run, values, arriving)
            values[k] = None
        for k in plan.loads:
            if k in arriving:
                plan.steps[k].collect(run, arriving.pop(k))
        yield number


def _send_adjoints(
    plan: Plan,
    number: int,
    run: Run,
    values: Trace,
    arriving: dict[int, list[tuple[Folds | None, Value]]],
) -> None:
    step, arrived = plan.steps[number], arriving.pop(number)
    if not step.has_gradient or step.collect(run, arrived):
        return
    folds, parts = zip(*sorted(arrived, key=lambda part: getattr(part[0], "start", 0)), strict=True)
    adjoint = parts[0] if len(parts) == 1 else parts[0].cat(parts)
    if len(parts) > 1 or folds[0] is not None:
        is_permutation, index = plan.adjoint_order(number, folds)
        adjoint = take(adjoint, index) if is_permutation else adjoint.add_at(index, step.num_folds)
    adjoints = step.backward(run, values, values[number], adjoint)
    for source, part in zip(step.sources, adjoints, strict=True):
        if part is not None:
            part = part.conj() if source.is_conjugated else part
            for piece in source.pieces:
                if plan.steps[piece.step].has_gradient:
                    arriving.setdefault(piece.step, []).append(
                        (piece.folds, take(part, piece.places))
                    )
