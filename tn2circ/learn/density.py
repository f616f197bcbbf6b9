"""`fit_density`: from a table to a mixture of the models that do best on validation data."""

import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike
from tn2circ.engine.switches import may_compile
from tn2circ.learn.columns import infer_columns, read_rows
from tn2circ.learn.fitting import read_seed
from tn2circ.learn.objective import check_rows
from tn2circ.learn.schedule import as_amount, progress_bar
from tn2circ.learn.search import Search
from tn2circ.models import Mixture
from tn2circ.models.model import Model

_USUAL_BUDGET, _COMPILING_BUDGET = 600.0, 45.0  # seconds
_VALID_SHARE, _MAX_VALID, _MIN_ROWS = 0.15, 4096, 10
_MAX_MODELS, _FLOOR = 8, 1e-3
_GAIN = 1e-4  # nats for each variable, below which a trial was in vain


def fit_density(
    train: ArrayLike,
    valid: ArrayLike = None,
    *,
    time_budget: float | None = None,
    num_states: int | Sequence[int | None] | None = None,
    progress: bool | None = None,
    seed: int = 0,
    generator: torch.Generator | None = None,
) -> Mixture:
    """Return a model of the rows, with its structure, size and regularisation chosen on `valid`.

    It is a mixture of the best models tried, the heaviest first. The last has independent
    variables, and keeps every valid row's probability above 0. Ctrl-C returns the best so far.

    Args:
        train, valid: (row, variable), with NaN for a missing value. Without `valid`, some rows
            of `train` are set aside.
        time_budget: in seconds. Without one, the search ends after a few trials that gain
            nothing, or after ten minutes.
        num_states: one number, or a list by variable, with 0 for a continuous variable and None
            to infer it. A column of small whole numbers has the states from 0 to its largest, and
            at least two. Any other is continuous.
        progress: whether to show a bar; by default, only on a terminal.
    """
    started = time.monotonic()
    budget = _USUAL_BUDGET if time_budget is None else as_amount(time_budget, "time_budget")
    x = read_rows(train, "train")
    held = x[:0] if valid is None else read_rows(valid, "valid")
    if held.shape[1] != x.shape[1]:
        raise ValueError(f"valid has {held.shape[1]} columns, but train has {x.shape[1]}.")
    device, x, held = x.device, x.cpu(), held.cpu()
    columns = infer_columns([x, held], num_states)
    generator = torch.Generator().manual_seed(read_seed(seed, generator))
    rest, kept = (rows[_shuffled(rows, generator)] for rows in (x, held))
    if valid is None:
        count = min(_MAX_VALID, math.ceil(_VALID_SHARE * len(x))) if len(x) >= _MIN_ROWS else 0
        rest, kept = rest[count:], rest[:count]

    search = Search(rest, kept[:_MAX_VALID], columns, generator, started + budget, device)
    ensemble = _Ensemble(search.independent())
    for rows, name in ((x, "train"), (held, "valid")) if num_states is not None else ():
        check_rows(ensemble.floor, rows, None, name)
    bar, token = progress_bar(progress), may_compile.set(budget >= _COMPILING_BUDGET)
    try:
        if len(kept):
            ensemble.add(ensemble.floor, search.score(ensemble.floor))
            failures = 0
            for model, log_probs in search.run():
                before = ensemble.loss
                ensemble.add(model, log_probs)
                is_vain = search.has_probed and before - ensemble.loss < _GAIN * len(columns)
                failures = (failures + 1) * is_vain
                bar.set_postfix_str(f"valid {ensemble.loss:.5g}", refresh=False)
                bar.update(min(1, (time.monotonic() - started) / budget) - bar.n)
                if failures >= (3 if time_budget is None else 20):
                    break
    except KeyboardInterrupt:
        pass
    finally:
        may_compile.reset(token)
        bar.close()
    return ensemble.mixture()


def _shuffled(rows: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randperm(len(rows), generator=generator, device="cpu")


class _Ensemble:
    """The models that make the best mixture, with their log probabilities of valid rows."""

    def __init__(self, floor: Model) -> None:
        self.floor, self.loss = floor, math.inf
        self._members: list[tuple[float, Model, Tensor]] = []

    def add(self, model: Model, log_probs: Tensor) -> None:
        members = [*self._members, (0.0, model, log_probs.double())]
        logs = torch.stack([own for *_, own in members], 1)
        # Each model's chance of each row, relative to the best one's; the weights follow by EM.
        chances, weights = logs.softmax(1), logs.new_ones(len(members))
        for _ in range(200):
            weights = weights * (chances.T @ (chances @ weights).reciprocal()) / len(logs)
        self.loss = -(logs + weights.log()).logsumexp(1).mean().item()
        order = weights.argsort(descending=True)[:_MAX_MODELS].tolist()
        self._members = [
            (weights[k].item(), members[k][1], members[k][2]) for k in order if weights[k] > 0.01
        ]

    def mixture(self) -> Mixture:
        floor = sum(weight for weight, model, _ in self._members if model is self.floor)
        others = [member[:2] for member in self._members if member[1] is not self.floor]
        weights, models = zip(*others, (max(floor, _FLOOR), self.floor), strict=True)
        return Mixture(models, weights)
