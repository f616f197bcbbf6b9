"""A Born machine learns binary images by sweeps, and draws and completes some (Han et al. 2018)."""

import argparse
import math

import numpy as np
import torch

import tn2circ as t2c

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="an .npz whose array `train` has a square 0/1 image in each row")
parser.add_argument("--rank", type=int, default=30)
parser.add_argument("--sweeps", type=int, default=10)
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--picture", default="mnist_sweeps.png")
options = parser.parse_args()
generator = torch.Generator().manual_seed(options.seed)

images = torch.from_numpy(np.load(options.data)["train"]).long()
pixels = images.shape[1]
born = t2c.Squared(t2c.TensorTrain.random([2] * pixels, 2, generator=generator))
settings = {"max_rank": options.rank, "epochs": options.sweeps, "lr": options.lr}
history = t2c.fit(born, images, method="sweep", seed=options.seed, **settings)
for sweep, (loss, seconds) in enumerate(zip(history.train, history.seconds, strict=True), 1):
    print(f"sweep {sweep}: {seconds:.1f} s, NLL {loss:.2f}")
print(f"train NLL: {-born.log_prob(images).mean():.2f}")

shown = images[:12].float()
halves = shown.where(torch.arange(pixels) >= pixels // 2, math.nan)
rows = {
    "images": shown,
    "given": halves,
    "completed": born.sample((), halves, generator=generator),
    "drawn": born.sample(len(shown), generator=generator),
}
t2c.plot.samples(torch.stack([*rows.values()]), labels=rows).figure.savefig(
    options.picture, dpi=200
)
print(f"wrote {options.picture}")
