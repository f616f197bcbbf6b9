"""Time the GPU jobs beside their baselines on the same card: `python -m tests.benchmarks.gpu`.

Without CUDA, it counts their operations and waits on the stand-in instead.
"""

import argparse
import importlib.util
from typing import NamedTuple

import torch

import tn2circ as t2c
from tests.benchmarks import jobs, trees
from tests.benchmarks.timing import medians, milliseconds, print_row, verdict
from tests.devices.stand_in import DEVICE, StandIn

WARM_UP = 4  # calls; the third records a CUDA graph
H100_BUDGET = 2**32  # bytes
COLUMNS = ", ms", ", ratio", ", target", ", share"


class Job(NamedTuple):
    name: str
    target: float | None
    prepare: object
    sizes: dict
    work: int  # the multiply-adds of the plainest method, without Z


def chain_jobs():
    for rank, dtype in [*((r, torch.float32) for r in (16, 27, 64, 256)), (32, torch.complex64)]:
        name, site = (
            f"rank {rank}{', complex' * dtype.is_complex}",
            rank**2 * (1 + 3 * dtype.is_complex),
        )
        for query, prepare, count, sites, passes in [
            ("log_prob", jobs.log_prob, 8192, 784, 1),
            ("log_prob", jobs.log_prob, 4, 784, 1),
            ("loss and gradient", jobs.gradient, 256, 784, 3),
            ("sample", jobs.samples, 4096, 100, 2),
        ]:
            sizes = {"rank": rank, "count": count, "sites": sites, "dtype": dtype}
            target, work = 10 if rank <= 64 else 2, passes * count * sites * site
            yield Job(f"{query}, {name}, {count:,} rows", target, prepare, sizes, work)


def tree_jobs():
    has_cirkit = importlib.util.find_spec("cirkit") and torch.cuda.is_available()
    for units in (32, 128):
        for query, passes, by_hand, by_cirkit in [
            ("log_prob", 1, jobs.tree_log_prob, trees.log_prob),
            ("loss and gradient", 3, jobs.tree_gradient, trees.gradient),
        ]:
            sizes, node = {"units": units, "count": 256}, passes * 256 * units**2
            yield Job(f"tree {query}, {units} units", None, by_hand, sizes, 1023 * node)
            for dtype in (torch.float32, torch.complex64) if has_cirkit else ():
                name = f"cirkit: {query}, {units} units{', complex' * dtype.is_complex}"
                work = 265 * node * (1 + 3 * dtype.is_complex)
                yield Job(name, 5, by_cirkit, {**sizes, "dtype": dtype}, work)


def contenders(job, device, with_kernels):
    """Return the baseline and our calls, once they are warm and have proved to agree."""
    torch.manual_seed(0)
    contest = job.prepare(None, device=device, **job.sizes)
    calls = [contest.ours, *[t2c.gpu_kernels()(contest.ours)] * with_kernels]
    expected = contest.baseline()
    for call in calls:
        for _ in range(WARM_UP if with_kernels else 1):
            result = call()
        contest.check(result, expected)
    return [contest.baseline, *calls]


def time_jobs(chosen, seconds, device="cuda", size=8192):
    matrix = torch.randn(size, size, device=device)
    peak = len(matrix) ** 3 / medians([lambda: matrix @ matrix], seconds)[0]
    card = torch.cuda.get_device_name() if matrix.is_cuda else device
    print(
        f"{card}, torch {torch.__version__}. A share is of the "
        f"{2 * peak / 1e12:.1f} TFLOP/s that a large float32 product reaches.\n"
    )
    columns = [f"{path}{cell}" for path in ("torch", "kernels") for cell in COLUMNS]
    print_row(["job", "baseline, ms", *columns])
    print_row(["---", *["--:"] * (1 + len(columns))])
    for job in chosen:
        baseline, *ours = medians(contenders(job, device, with_kernels=True), seconds)
        cells = [job.name, milliseconds(baseline)]
        for own in ours:
            cells += milliseconds(own), *verdict(baseline / own, job.target)
            cells.append(f"{job.work / own / peak:.1%}")
        print_row(cells)


def count(job):
    """Return the operations of the baseline and of a warm call, and that call's waits."""
    with StandIn() as stand_in, t2c.memory_budget(H100_BUDGET):
        counts = []
        for call in contenders(job, DEVICE, with_kernels=False):
            stand_in.launches = 0
            stand_in.waits.clear()
            call()
            counts.append(stand_in.launches)
        return [*counts, stand_in.waits.total()]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", default="", help="run the jobs whose names contain this")
    parser.add_argument("--seconds", type=float, default=1.0, help="of timing, for each side")
    options = parser.parse_args()
    if not (chosen := [job for job in (*chain_jobs(), *tree_jobs()) if options.only in job.name]):
        parser.error(f"no job's name contains {options.only!r}")
    if torch.cuda.is_available():
        time_jobs(chosen, options.seconds)
        return
    print("There is no GPU, so these are counts on a stand-in, and not times.\n")
    print_row(["job", "baseline, operations", "tn2circ, operations", "tn2circ, waits"])
    print_row(["---", *["--:"] * 3])
    for job in chosen:
        print_row([job.name, *(f"{number:,}" for number in count(job))])


if __name__ == "__main__":
    main()
