"""Chains on an accelerator, where a launch costs as much as megabytes of arithmetic.

Neighbouring sites are multiplied in pairs, level by level, so that few spans are left to walk.
All of that is batched torch. Only the walks are loops, and `triton_walks` has each as a kernel.

Nothing waits for the device until a job is done. It is then asked whether any number came near
underflow, and if so the job returns None, which leaves it to the plan.
"""

from tn2circ.engine.gpu import amplitudes, norms, samples
from tn2circ.engine.gpu.cores import PaddedChain


class GpuChain(PaddedChain):
    """It does the jobs of `ShortChain`, and draws samples."""

    values, value_gradient = amplitudes.values, amplitudes.value_gradient
    squared_norm, norm_gradient = norms.squared_norm, norms.norm_gradient
    draw = samples.draw
