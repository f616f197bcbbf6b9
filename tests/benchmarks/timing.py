"""Calls, timed side by side."""

import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch

ROUNDS = 3


def timed(call):
    start = time.perf_counter()
    result = call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def medians(calls, seconds):
    """Return each call's median time. They take turns, so that all meet the same machine."""
    times = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, own in zip(calls, times, strict=True):
            stop = time.perf_counter() + seconds / ROUNDS
            own.append(timed(call)[0])
            while time.perf_counter() < stop:
                own.append(timed(call)[0])
    return list(map(statistics.median, times))


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def milliseconds(seconds):
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def verdict(ratio, target):
    """Return the cells of a ratio and of its target."""
    wanted = "" if target is None else f"{target}x" + ", missed" * (ratio < target)
    return f"{ratio:.{1 + (ratio < 1)}f}x", wanted


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)
