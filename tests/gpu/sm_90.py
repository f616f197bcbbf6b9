"""Compile the kernels for an H100, as their launchers ask for them, and print a line of JSON each.

It needs no GPU, but a process of its own, because Triton either interprets or compiles.

    python -m tests.gpu.sm_90 [RANK ...]
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from tn2circ.engine.gpu import triton_walks

H100 = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
)


def report(kernel, rank, dtype):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "kernel.ptx").write_text(ptx := kernel.asm["ptx"])
        command = [
            get_ptxas(90).path,
            "-v",
            "--gpu-name=sm_90a",
            path,
            "-o",
            f"{path}.o",
        ]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {
        "name": kernel.name,
        "rank": rank,
        "dtype": str(dtype),
        "shared_bytes": kernel.metadata.shared,
        "registers": int(re.search(r"Used (\d+) registers", log)[1]),
        "spilled_bytes": int(re.search(r"(\d+) bytes spill stores", log)[1]),
        "products": sorted(set(re.findall(r"\b(?:wgmma|mma|fma)\.\S+", ptx))),
        "has_tf32": "tf32" in ptx,
    }


def main(ranks):
    compiled = []

    def launcher(kernel, grid):
        return lambda *args, **options: compiled.append(kernel.warmup(*args, grid=grid, **options))

    triton.runtime.driver.set_active(H100)
    triton.JITFunction.__getitem__ = launcher
    for rank in ranks:
        for dtype in (torch.float32, torch.float64):
            tables, codes = torch.empty(2, 3, rank, rank, dtype=dtype), torch.empty(2, 5).long()
            triton_walks.walk(tables, codes, tables.new_empty(5, rank))
            if dtype == torch.float64 and triton_walks.suits_grams(rank, 2):
                triton_walks.walk_grams(tables.new_empty(2, 9, rank, 2, rank), tables[:, 0])
            if dtype == torch.float64 and triton_walks.suits_draws(rank, 3):
                triton_walks.draw(tables.new_empty(9, rank, 6, rank), tables.new_empty(9, 5))
            while compiled:
                print(json.dumps(report(compiled.pop(0), rank, dtype)), flush=True)


if __name__ == "__main__":
    main(map(int, sys.argv[1:] or [1, 5, 16, 27, 32, 37, 64, 100, 256, 512]))
