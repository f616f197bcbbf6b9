"""The README's picture: a Born machine that has learnt bars and stripes, and a ring."""

import argparse
import itertools
import math

import matplotlib.pyplot as plt
import torch

import tn2circ as t2c

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--side", type=int, default=6, help="of the images")
parser.add_argument("--figure", default="pictures.png")
options = parser.parse_args()
side = options.side
torch.manual_seed(0)

lines = torch.tensor(list(itertools.product([0, 1], repeat=side)))
images = torch.cat([lines.repeat(1, side), lines.repeat_interleave(side, 1)]).unique(dim=0)
born = t2c.Squared(t2c.TensorTrain.random([2] * side**2, 2))
t2c.fit(born, images, method="sweep", max_rank=2 ** (side + 1), epochs=2, seed=0)

shown = images[torch.randperm(len(images))[:8]].float()
hidden = shown.where(torch.rand(shown.shape) < 0.3, math.nan)
rows = torch.stack([born.sample(len(hidden)), hidden, born.sample((), hidden)])
ring = t2c.gaussian_mixture([1, -0.36], torch.zeros(2, 2), [[1], [0.6]], squared=True)

figure = plt.figure(figsize=(10, 4.6), layout="constrained")
left, right = figure.subfigures(1, 2, width_ratios=[1, 1.35])
top, bottom = right.subfigures(2, height_ratios=[1, 1.1])
curve, image = bottom.subplots(1, 2, width_ratios=[1.3, 1])
t2c.plot.circuit(born, ax=left.add_axes((0, 0, 1, 1))).set_title("A tensor train as a circuit")
samples = t2c.plot.samples(rows, labels=["drawn", "given", "completed"], ax=top.subplots())
samples.set_title("Exact samples of its square")
t2c.plot.entanglement(born, ax=curve).set_title("Its entanglement")
t2c.plot.density(ring, names=["x", "y"], aspect="equal", colorbar=False, ax=image)
image.set_title("A subtractive mixture")
figure.savefig(options.figure)
print(f"wrote {options.figure}")
