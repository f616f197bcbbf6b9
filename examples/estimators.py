"""Two estimates of an expectation under a squared Gaussian mixture, against its exact value."""

import argparse
import itertools
import time

import numpy as np
import torch

import tn2circ as t2c

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dimensions", type=int, nargs="+", default=[16, 32, 64])
parser.add_argument("--samples", type=int, default=10_000)
parser.add_argument("--repeats", type=int, default=5)
parser.add_argument("--figure", help="where to save a picture; it needs matplotlib")
options = parser.parse_args()
torch.manual_seed(0)


def uniform(low, high, *shape):
    return torch.empty(shape, dtype=torch.float64).uniform_(low, high)


def trial(dimension, count):
    """Return the logs of the value and of each method's error and standard error, and its time."""
    weights = uniform(0.5, 1, count) * torch.tensor([1, -0.5]).repeat(count)[:count]
    shape, many = (count, dimension), (100, dimension)
    p = t2c.gaussian_mixture(
        weights, uniform(-0.5, 0.5, *shape), uniform(2, 3, *shape), squared=True
    )
    f = t2c.gaussian_mixture(
        uniform(1e4, 1e5, 100), uniform(-1, 1, *many), uniform(1, 2, *many)
    ).mass
    exact = (t2c.integrate(t2c.multiply(p.mass, f)).slog()[1] - p.log_partition()).exp().detach()
    results = []
    for method in METHODS:
        start = time.perf_counter()
        mean, error = t2c.queries.estimate(p, f, options.samples, method=method)
        seconds = time.perf_counter() - start
        results.append([exact.log(), (mean - exact).abs().log(), error.log(), seconds])
    return torch.tensor(results)


METHODS, COUNTS = ("difference", "sample"), (2, 4, 6)
print("dimension components method      log value  log error  log standard error  seconds")
table = []
for dimension, count in itertools.product(options.dimensions, COUNTS):
    table.append(torch.stack([trial(dimension, count) for _ in range(options.repeats)]).mean(0))
    for method, row in zip(METHODS, table[-1], strict=True):
        figures = "{:10.1f} {:10.1f} {:19.1f} {:8.2f}".format(*row)
        print(f"{dimension:9} {count:10} {method:10} {figures}")

if options.figure:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    errors, times = figure.subplots(1, 2)
    results = torch.stack(table).unflatten(0, (-1, len(COUNTS))).numpy()
    for (i, count), (j, method) in itertools.product(enumerate(COUNTS), enumerate(METHODS)):
        style = {"color": f"C{i}", "linestyle": ["-", "--"][j], "marker": "ox"[j]}
        errors.plot(options.dimensions, np.exp(results[:, i, j, 1] - results[:, i, j, 0]), **style)
        times.plot(options.dimensions, results[:, i, j, 3], label=f"{method}, {count}", **style)
    errors.set(xlabel="dimension", ylabel="relative error", yscale="log", xticks=options.dimensions)
    times.set(xlabel="dimension", ylabel="seconds", yscale="log", xticks=options.dimensions)
    figure.legend(title="method, components", loc="outside right center")
    figure.savefig(options.figure)
