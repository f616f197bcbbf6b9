"""From tensornetwork's DMRG to a Born machine, and back."""

import argparse
import io

import numpy as np
import tensornetwork as tn
import torch

import tn2circ as t2c

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--spins", type=int, default=32)
parser.add_argument("--rank", type=int, default=32)
parser.add_argument("--samples", type=int, default=20_000)
options = parser.parse_args()
n = options.spins

# The ground state of the Heisenberg chain, by tensornetwork alone.
np.random.seed(0)
mps = tn.FiniteMPS.random([2] * n, [options.rank] * (n - 1), dtype=np.float64)
hamiltonian = tn.FiniteXXZ(np.ones(n - 1), np.ones(n - 1), np.zeros(n), dtype=np.float64)
tn.matrixproductstates.dmrg.stdout = io.StringIO()  # it reports on every site, however quiet
energy = tn.FiniteDMRG(mps, hamiltonian).run_one_site(num_sweeps=8, precision=1e-8)
print(f"energy of {n} spins: {energy:.6f}")

# The same state as a circuit, and its square as a distribution over spins.
circuit = t2c.to_circuit(mps)
born = t2c.Squared(circuit)
print(circuit)
print(f"log Z: {born.log_partition().item():.1e}")

neel = [site % 2 for site in range(n)]
for row in (neel, [1 - spin for spin in neel], [1, 0, *neel[2:]]):
    print(f"p({''.join(map(str, row))}) = {born.log_prob(row).exp().item():.6e}")

# A correlation from exact samples, beside tensornetwork's own value.
site = n // 2 - 1
spins = born.sample(options.samples, generator=torch.Generator().manual_seed(0)) - 0.5
products = spins[:, site] * spins[:, site + 1]
sz = np.diag([-0.5, 0.5])
(expected,) = mps.measure_two_body_correlator(sz, sz, site, [site + 1])
print(
    f"<Sz[{site}] Sz[{site + 1}]>: {products.mean():.4f} +- "
    f"{products.std() / options.samples**0.5:.4f} from samples, {expected:.4f} by tensornetwork"
)

back = t2c.interop.to_tensornetwork(t2c.to_tensor_train(circuit))
change = max(abs(a - b).max() for a, b in zip(back.tensors, mps.tensors, strict=True))
print(f"largest change in any tensor after the round trip: {change}")
