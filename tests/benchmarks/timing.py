"""Two calls, timed side by side."""

import statistics
import time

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


def milliseconds(seconds):
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def verdict(ratio, target):
    """Return the cells of a ratio and of its target."""
    wanted = "" if target is None else f"{target}x" + ", missed" * (ratio < target)
    return f"{ratio:.{1 + (ratio < 1)}f}x", wanted


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)
