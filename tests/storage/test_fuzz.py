"""Whatever a file holds, it loads or gets a `ValueError`, within a cap on time and memory.

`pytest --hypothesis-profile=long` tries many more.
"""

import collections
import contextlib
import multiprocessing
import os
import random
import signal
import sys
import warnings

import pytest
import torch
from hypothesis import settings

import tn2circ as t2c
from tests.storage import mutations

SECONDS, BYTES = 10, 2**30


def use(obj):
    """Run what a file held. It may lack what a query needs, which is a `ValueError` too."""
    repr(obj)
    with contextlib.suppress(ValueError), torch.no_grad():
        model = obj if hasattr(obj, "log_prob") else None
        circuit = model.circuit if model else t2c.to_circuit(obj)
        if not circuit.expression.hidden:
            circuit.slog(torch.zeros(2, circuit.columns.count))
        (model or t2c.Squared(circuit)).log_prob(torch.zeros(2, circuit.columns.count))


def outcome(kind, seed, path):
    with warnings.catch_warnings(action="ignore"):  # from casts
        getattr(mutations, kind)(random.Random(seed), path)
    with t2c.memory_limit(BYTES / 16):
        try:
            obj = (t2c.logic.from_cnf if kind == "dimacs" else t2c.load)(path)
        except ValueError as error:
            assert str(path) in str(error) or kind == "dimacs"
            return "refused"
        use(obj)
    return "loaded"


def cap():
    import resource

    with open("/proc/self/statm") as sizes:
        used = int(sizes.read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (used + BYTES, resource.RLIM_INFINITY))
    torch.set_num_threads(1)


def fuzz(kind, count, path, latest):
    cap()
    outcomes = collections.Counter()
    for latest.value in range(count):
        signal.setitimer(signal.ITIMER_PROF, SECONDS)  # it ends the process, even inside C
        outcomes[outcome(kind, latest.value, path)] += 1
    assert outcomes["loaded"] and outcomes["refused"] > count / 4


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.parametrize(
    ("kind", "share", "library"),
    [("native", 8, "numpy"), ("npz", 3, "lzma"), ("itensor", 1, "h5py"), ("dimacs", 3, "pysdd")],
)
def test_a_changed_file_loads_or_is_refused(kind, share, library, tmp_path):
    pytest.importorskip(library)
    context, count = multiprocessing.get_context("fork"), share * settings().max_examples
    latest = context.Value("q")
    (child := context.Process(target=fuzz, args=(kind, count, tmp_path / "file", latest))).start()
    child.join()
    assert child.exitcode == 0, f"at seed {latest.value}"
