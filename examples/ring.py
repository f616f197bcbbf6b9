"""A ring has a hole, which a mixture of two Gaussians can make only by subtracting."""

import argparse

import torch

import tn2circ as t2c

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--figure", help="where to save a picture; it needs matplotlib")
options = parser.parse_args()
torch.manual_seed(0)


def ring(count):
    angles, radii = 2 * torch.pi * torch.rand(count), 1 + 0.26 * torch.randn(count)
    return radii[:, None] * torch.stack([angles.cos(), angles.sin()], 1)


def gaussians(units):
    return t2c.random_circuit((0, 1), units=units, leaf="gaussian", domain=(-1, 1), monotone=True)


splines = t2c.random_circuit((0, 1), units=4, leaf="spline", num_states=12, domain=(-2.5, 2.5))
models = {
    "2 Gaussians": t2c.Monotone(gaussians(2)),
    "16 Gaussians": t2c.Monotone(gaussians(16)),
    "2 added, squared": t2c.Squared(gaussians(2)),
    "2 subtracted, squared": t2c.gaussian_mixture(
        torch.tensor([1.0, -0.1]),
        0.1 * torch.randn(2, 2),
        torch.tensor([[1.0], [0.5]]),
        squared=True,
    ),
    "splines, squared": t2c.Squared(splines),
}
train, test, scores = ring(10_000), ring(10_000), {}
for name, model in models.items():
    optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, options.steps)
    for _ in range(options.steps):
        optimiser.zero_grad()
        (-model.log_prob(train[torch.randint(len(train), (512,))]).mean()).backward()
        optimiser.step()
        schedule.step()
    scores[name] = model.log_prob(test).mean().item()
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"{name:22} {size:4} parameters, test log-likelihood {scores[name]:.3f}")

if options.figure:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(15, 2.9), layout="constrained")
    first, *others = figure.subplots(1, 1 + len(models), sharex=True, sharey=True)
    first.scatter(*train[:3000].T.numpy(), s=1)
    first.set(title="data", aspect="equal", xlim=(-2, 2), ylim=(-2, 2))
    for axes, (name, model) in zip(others, models.items(), strict=True):
        t2c.plot.density(model, limits=(-2, 2), colorbar=axes is others[-1], vmax=0.3, ax=axes)
        axes.set(title=f"{name}\n{scores[name]:.3f}", aspect="equal", xlabel="", ylabel="")
    figure.savefig(options.figure)
