"""CP, Tucker and a PSD kernel model, each to a circuit and back."""

import argparse

import numpy as np

import tn2circ as t2c

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rank", type=int, default=3)
rank = parser.parse_args().rank
normal = np.random.default_rng(0).standard_normal
factors = [normal((states, rank)) for states in (4, 5, 6)]

for network, way_back in [
    (t2c.CP(factors, normal(rank)), t2c.to_cp),
    (t2c.Tucker(normal((rank, rank, rank)), factors), t2c.to_tucker),
]:
    circuit = t2c.to_circuit(network)
    train = t2c.to_tensor_train(circuit)
    print(network, circuit, sep="\n  ")
    for name, result in [("on the way back", way_back(circuit)), ("as a train", train)]:
        print(f"  error {name}: {(result.dense() - network.dense()).abs().max():.0e}")

root = normal((rank, 8))
psd = t2c.PSDModel(root.T @ root, anchors=normal((8, 2)), lengthscale=[0.5, 2.0])
model = t2c.Squared(psd)  # a sum of `rank` squares
print(psd, model.circuit, sep="\n  ")
print(f"  density at the origin: {model.log_prob([0.0, 0.0]).exp():.4f}")
print(f"  error on the way back: {(t2c.to_psd(model).matrix - psd.matrix).abs().max():.0e}")
