"""How time and memory grow with sites and rows: `python -m tests.benchmarks.growth`."""

import argparse
import itertools
import subprocess
import sys

import torch

import tn2circ as t2c
from tests.benchmarks.timing import (
    in_new_process,
    medians,
    milliseconds,
    peak_bytes,
    print_row,
    timed,
)
from tests.reference import random_cores

COLD_START = """
import time, torch
cores = [torch.randn(1 if k == 0 else 32, 2, 1 if k == 31 else 32) for k in range(32)]
start = time.perf_counter()
import tn2circ as t2c
t2c.Squared(t2c.TensorTrain(cores)).log_prob(torch.zeros(32))
print(time.perf_counter() - start)
"""


def chain(n):
    cores = random_cores([2] * n, 8, torch.float32)
    return lambda: t2c.Squared(t2c.TensorTrain(cores))


def tree(n):
    nodes = t2c.trees.random(n)
    return lambda: t2c.Squared(t2c.random_circuit(nodes, units=8, num_states=2))


def by_sites(kind, n):
    """Return the time of each job's first call, in a process that has loaded the kernels."""
    for size in (100, n):
        times, build = {}, kind(size)
        times["build"], model = timed(build)
        x, observed = torch.randint(2, (16, size)), torch.rand(16, size) < 0.5
        for name, query in QUERIES.items():
            times[name], _ = timed(lambda: query(model, x, observed))  # noqa: B023
    return times


QUERIES = {
    "log_prob": lambda p, x, _: p.log_prob(x),
    "gradient": lambda p, x, _: p.log_prob(x).sum().backward(),
    "marginals": lambda p, x, observed: p.marginals(x, observed),
    "sample": lambda p, x, _: p.sample(len(x)),
}


@torch.no_grad()
def by_rows(kind, is_masked, count):
    """Return a warm `log_prob`'s time, and how far the peak memory grew beyond its input."""
    model, x = kind(70)(), torch.randint(2, (count, 70), dtype=torch.uint8)
    observed = torch.randint(2, x.shape, dtype=torch.bool) if is_masked else None
    model.log_prob(x[:5000], observed[:5000] if is_masked else None)
    before = peak_bytes()
    (seconds,) = medians([lambda: model.log_prob(x, observed)], 0)
    return seconds, peak_bytes() - before


def growth(times):
    factors = ", ".join(f"{b / a:.1f}" for a, b in itertools.pairwise(times))
    return [*map(milliseconds, times), factors]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.growth", description=__doc__)
    parser.add_argument("--sites", type=int, default=100_000, help="rows go to 10 times this")
    largest = parser.parse_args().sites
    sizes = [largest // 100, largest // 10, largest]
    print_row(["sites", *(f"{n:,}, ms" for n in sizes), "growth"])
    print_row(["---", *["--:"] * 4])
    for kind in (chain, tree):
        results = [in_new_process(by_sites, kind, n) for n in sizes]
        for name in results[0]:
            print_row([f"{kind.__name__}: {name}", *growth([times[name] for times in results])])
    print()
    print_row(["rows", *(f"{10 * n:,}, ms" for n in sizes), "growth", "peak, MiB"])
    print_row(["---", *["--:"] * 5])
    for kind, is_masked in itertools.product((chain, tree), (False, True)):
        arguments = by_rows, kind, is_masked
        times, peaks = zip(*(in_new_process(*arguments, 10 * n) for n in sizes), strict=True)
        name = f"{kind.__name__}: log_prob{', half missing' * is_masked}"
        print_row([name, *growth(times), ", ".join(f"{peak / 2**20:.0f}" for peak in peaks)])
    seconds = float(subprocess.check_output([sys.executable, "-c", COLD_START]))
    print(f"\nImport, a train of 32 sites and its first log_prob: {milliseconds(seconds)} ms")


if __name__ == "__main__":
    from tests.benchmarks import growth as module  # by a name that a new process can import

    module.main()
