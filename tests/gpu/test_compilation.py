"""Every Triton kernel compiles for an H100, and fits it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

H100_SHARED_BYTES = 227 * 1024  # for one block


def test_kernels_fit_an_h100_in_full_precision(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    # The largest blocks of each kernel, with masks. Complex cores arrive as real ones.
    command = [sys.executable, "-m", "tests.gpu.sm_90", "27", "64", "300"]
    root = Path(__file__).parents[2]
    output = subprocess.run(command, env=environment, cwd=root, stdout=subprocess.PIPE, check=True)
    reports = [json.loads(line) for line in output.stdout.splitlines()]
    assert {(report["name"], report["dtype"]) for report in reports} == {
        ("_walk", "torch.float32"),
        *((name, "torch.float64") for name in ("_walk", "_walk_grams", "_draw")),
    }
    for report in reports:
        assert report["shared_bytes"] <= H100_SHARED_BYTES
        assert not report["spilled_bytes"] and not report["has_tf32"]
        kind = "f32" if report["dtype"] == "torch.float32" else "f64"
        assert report["products"] and all(name.endswith(kind) for name in report["products"])
