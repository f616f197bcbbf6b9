"""Time each job through the public API beside its baseline: `python -m tests.benchmarks`."""

import argparse
from pathlib import Path

import torch

from tests.benchmarks import conversions, jobs, physics, reasoning, trees
from tests.benchmarks.timing import (
    in_new_process,
    medians,
    milliseconds,
    peak_bytes,
    print_row,
    timed,
    verdict,
)

JOBS = [job for subject in (jobs, trees, conversions, physics, reasoning) for job in subject.JOBS]


def measure(number, data, seconds):
    """Return a job's row of the table. It runs in a process of its own, so that it starts cold."""
    torch.manual_seed(0)
    job = JOBS[number]
    contest = job.prepare(data)
    before = peak_bytes()
    first, result = timed(contest.ours)
    memory = peak_bytes() - before
    contest.check(result, contest.baseline())

    ours, baseline = medians([contest.ours, contest.baseline], seconds)
    cells = [job.name, *map(milliseconds, (baseline, ours)), *verdict(baseline / ours, job.target)]
    return [*cells, f"{first:.2f}", f"{memory / 2**20:.0f}"]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with binarized_mnist.npz")
    parser.add_argument("--only", default="", help="run the jobs whose names contain this")
    parser.add_argument("--seconds", type=float, default=1.5, help="of timing, for each side")
    options = parser.parse_args()
    if options.data and not (options.data / "binarized_mnist.npz").is_file():
        parser.error(f"{options.data} has no binarized_mnist.npz")
    if not (chosen := [k for k, job in enumerate(JOBS) if options.only in job.name]):
        parser.error(f"no job's name contains {options.only!r}")

    rows = "MNIST rows where they fit" if options.data else "random rows"
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {rows}\n")
    print("| job | baseline, ms | tn2circ, ms | ratio | target | first call, s | peak, MiB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    from tests.benchmarks.__main__ import measure  # by a name that a new process can import

    for number in chosen:
        print_row(in_new_process(measure, number, options.data, options.seconds))


if __name__ == "__main__":
    main()
