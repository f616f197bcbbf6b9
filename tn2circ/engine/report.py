"""What a job will do and cost, for people to read."""

import collections
import itertools
from dataclasses import dataclass

import opt_einsum

from tn2circ.engine import passes, steps
from tn2circ.engine.chain import suits_kernels
from tn2circ.engine.jobs import Job
from tn2circ.engine.routes import Grams, Vectors
from tn2circ.engine.store import Snapshot
from tn2circ.limits import chunks, format_size

_MAX_LINES = 24
_MANY_ROWS = 2**20  # a larger batch has chunks of about the same size


@dataclass(frozen=True, repr=False)
class Report:
    """The plan of a query. Print it.

    Attributes:
        contractions: each distinct contraction, with how many calls and nodes it has.
        operations: the multiply-adds of the whole batch, without those of Z.
        peak_memory: an estimate of the bytes of working memory, without gradients.
        chunk_size: how many rows run together.
    """

    route: str
    contractions: tuple[tuple[str, int, int], ...]
    operations: int
    peak_memory: int
    chunk_size: int

    def __repr__(self) -> str:
        lines = [
            f"{self.route}, {self.chunk_size:,} rows at a time",
            "  calls   nodes  contraction",
        ]
        lines += [f"{c:7,} {n:7,}  {text}" for text, c, n in self.contractions[:_MAX_LINES]]
        if (hidden := len(self.contractions) - _MAX_LINES) > 0:
            lines.append(f"{'':17}and {hidden} more")
        totals = f"{self.operations:.3g} multiply-adds, peak memory {format_size(self.peak_memory)}"
        return "\n".join([*lines, totals])


def describe(job: Job, snapshot: Snapshot, num_rows: int) -> Report:
    """Return the report of a job of one row, as if it had `num_rows`."""
    route = job.route
    if isinstance(route, Vectors | Grams):
        work = route.work * num_rows
        if suits_kernels(route.chain.shapes, snapshot, work):
            return _describe_chain(route, "chain kernels", snapshot, num_rows)
        if isinstance(route, Vectors) and route.chain.suits_padding(snapshot):
            return _describe_chain(route, "chain in paired spans", snapshot, num_rows)
        if isinstance(route, Vectors) and route.chain.is_short(snapshot):
            return _describe_chain(route, "short chain in numpy", snapshot, num_rows)
    plan = job.plan(num_rows=num_rows)
    calls, nodes = collections.Counter[str](), collections.Counter[str]()
    for step in plan.steps:
        if not isinstance(step, steps.Load | steps.Constant):
            text = _describe_step(step) + ("" if step.has_rows else ", once for all rows")
            calls[text], nodes[text] = calls[text] + 1, nodes[text] + step.num_folds
    tier = passes.choose_tiers(plan, snapshot, num_rows, is_double=False)[0]
    parts = passes.split_rows(
        plan, tier, min(num_rows, _MANY_ROWS), snapshot.device, for_gradients=False
    )
    size = parts[-1].stop - parts[-1].start
    (shared, per_row), (held, held_per_row) = plan.num_operations, plan.num_values[False]
    memory = (held + 2 * size * held_per_row) * tier.dtype.itemsize
    lines = tuple((text, calls[text], nodes[text]) for text in calls)
    return Report(
        f"planned contractions in {tier.dtype}", lines, shared + num_rows * per_row, memory, size
    )


def _describe_step(step: steps.Step) -> str:
    if isinstance(step, steps.Contract):
        labels, sizes = step.pairing.labels, step.pairing.sizes
        letters = {
            k: opt_einsum.get_symbol(n)
            for n, k in enumerate(dict.fromkeys(itertools.chain(*labels)))
        }
        left, right, output = ("".join(map(letters.__getitem__, axes)) for axes in labels)
        return " ".join(
            [f"{left},{right}->{output}", *(f"{c}={sizes[k]}" for k, c in letters.items())]
        )
    return f"{type(step).__name__.lower()} {step.num_units} units"


def _describe_chain(route: Vectors | Grams, name: str, snapshot: Snapshot, num_rows: int) -> Report:
    shapes = route.chain.shapes
    is_gram = isinstance(route, Grams)
    itemsize = snapshot.dtype.itemsize
    equation = "lL,lsr,LsR->rR" if is_gram else "l,lr->r, at state s"
    counts = collections.Counter(map(tuple, shapes.tolist()))
    lines = tuple(
        (f"{equation} l={a} s={b} r={c}", 1, count) for (a, b, c), count in counts.items()
    )
    left, states, right = shapes.T
    operations = (left * states * right * (left + right) if is_gram else left * right).sum()
    vector_bytes = 4 * len(shapes) + int(right.max()) * itemsize
    row_bytes = route.chain.weights_bytes if is_gram else vector_bytes
    last = chunks(min(num_rows, _MANY_ROWS), row_bytes)[-1]
    size, cores = last.stop - last.start, int(shapes.prod(1).sum()) * itemsize
    return Report(name, lines, num_rows * int(operations), cores + size * row_bytes, size)
