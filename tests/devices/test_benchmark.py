"""The GPU benchmark runs, and a chain takes far fewer launches than its baseline."""

import pytest
import torch

from tests.benchmarks import gpu as benchmark
from tests.benchmarks import jobs, trees


def job(prepare, **sizes):
    return benchmark.Job("small", None, prepare, {"count": 64, **sizes}, 1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in does the counting")
@pytest.mark.parametrize("prepare", [jobs.log_prob, jobs.gradient, jobs.samples])
def test_a_chain_takes_fewer_launches_than_its_baseline(prepare):
    baseline, ours, waits = benchmark.count(job(prepare, rank=3, sites=130))
    assert ours < baseline / 2 and waits < 20


@pytest.mark.parametrize("prepare", [trees.log_prob, trees.gradient])
def test_cirkit_is_compared_on_the_same_device(prepare, gpu):
    pytest.importorskip("cirkit")
    small = job(prepare, units=2, dtype=torch.float32, side=2)
    baseline, ours = benchmark.contenders(small, gpu, with_kernels=False)
    assert all((r[0] if isinstance(r, tuple) else r).device == gpu for r in (baseline(), ours()))


def test_the_table_of_times_has_both_routes_and_the_verdict(capsys):
    small = job(jobs.log_prob, rank=3, sites=13)._replace(target=10**6)
    benchmark.time_jobs([small], 0, "cuda" if torch.cuda.is_available() else "cpu", size=64)
    header, _, row = capsys.readouterr().out.splitlines()[-3:]
    assert row.count("|") == header.count("|") and row.count("missed") == 2
