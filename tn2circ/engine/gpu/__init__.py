"""Chains on an accelerator, where a launch costs as much as megabytes of arithmetic.

Neighbouring sites are multiplied in pairs, level by level, so that few spans are left to walk.
All of that is batched torch. Only the walks are loops, and `triton_walks` has each as a kernel.

Nothing waits for the device until a job is done. It is then asked whether any number came near
underflow, and if so the job returns None, which leaves it to the plan.
"""

from tn2circ.engine.gpu.amplitudes import value_gradient, values
from tn2circ.engine.gpu.cores import PaddedChain
from tn2circ.engine.gpu.norms import norm_gradient, squared_norm
from tn2circ.engine.gpu.samples import draw

__all__ = ["PaddedChain", "draw", "norm_gradient", "squared_norm", "value_gradient", "values"]
