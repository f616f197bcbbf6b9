import subprocess
import sys

SCRIPT = """
import sys
import tn2circ as t2c

later = {f"tn2circ.{name}" for name in ("learn", "logic", "physics", "plot", "queries", "storage")}
assert not later & set(sys.modules)
assert set(t2c.__all__) <= set(dir(t2c)) and not hasattr(t2c, "misspelt")
from tn2circ import *
assert later <= set(sys.modules) and fit is t2c.learn.fit
assert not {"h5py", "matplotlib", "numba", "scipy", "tensornetwork", "triton"} & set(sys.modules)
"""


def test_every_public_name_loads_on_first_use_and_without_the_heavy_libraries():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
