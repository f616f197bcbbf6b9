"""`fit`: its arguments, checked and handed to a method."""

import inspect
import time
from typing import Any

import torch

from tn2circ.arrays import ArrayLike, as_count, device_of
from tn2circ.learn.adam import Adam
from tn2circ.learn.data import Data, check_conditions, is_shared_mask
from tn2circ.learn.em import EM
from tn2circ.learn.epochs import Training
from tn2circ.learn.objective import Loss, Objective
from tn2circ.learn.schedule import History, Schedule, as_amount
from tn2circ.learn.sweeps import Sweep
from tn2circ.learn.team import Team
from tn2circ.learn.trainer import Trainer
from tn2circ.models.model import Model
from tn2circ.storage.atomic import PathLike

_METHODS: dict[str, type[Trainer]] = {"adam": Adam, "sweep": Sweep, "em": EM}


def fit(
    model: Model,
    train: Any,
    valid: Any = None,
    *,
    method: str = "adam",
    epochs: int | None = None,
    time_budget: float | None = None,
    patience: int | None = None,
    batch_size: int | None = None,
    row_weights: ArrayLike = None,
    observed: ArrayLike = None,
    given: ArrayLike = None,
    loss: Loss | None = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
    seed: int = 0,
    generator: torch.Generator | None = None,
    distributed: bool = True,
    **options: Any,
) -> History:
    """Train a model in place, and return the history of the run.

    The model ends with the parameters that did best on `valid`, or without it, the latest.
    Ctrl-C ends the run in the same way. A loss that is not finite raises `ValueError`, with the
    last good parameters in place. Constraints and parameters without `requires_grad` stay fixed.

    Args:
        train, valid: rows (row, variable), with NaN for a missing value; a dict of them as "x",
            and of "row_weights" or arguments of `log_prob`; or a `DataLoader` of either.
        method: "adam" for any model, "sweep" for a squared chain, or "em" for a monotone circuit.
        epochs: passes over `train`. The learning rate decays over them, or over the
            `time_budget` if that is shorter. With neither, the method chooses a number.
        time_budget: in seconds, including those before a resume.
        patience: stop after this many epochs without a lower loss on `valid`.
        row_weights: how often each row of `train` counts.
        observed, given: masks on `train`, as for `log_prob`. One of shape (variable,) holds for
            `valid` too.
        loss: for Adam, `loss(model, **arrays)` gives each row's loss in place of `-log_prob`.
        checkpoint: a file that is replaced after each epoch. If it exists, the run resumes.
        progress: whether to show a bar; by default, only on a terminal.
        seed: of the order of the rows, unless a `generator` draws it.
        distributed: whether all processes of `torchrun` or `torch.distributed` share the work.
        options: of the method. "adam" has `lr`, `pull` and `average`; "sweep" has `max_rank`,
            `tol`, `lr` and `steps`; "em" has `smoothing` and `lr`.
    """
    started = time.monotonic()
    model = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
    kind = _checked_method(model, method, options)
    epochs = None if epochs is None else as_count(epochs, "epochs", minimum=0)
    time_budget = None if time_budget is None else as_amount(time_budget, "time_budget")
    if patience is not None and valid is None:
        raise ValueError("`patience` watches the loss on `valid`, but there is none. Pass it.")
    team = Team(distributed, model.circuit.device)
    objective = Objective(model, loss, team)
    extras = {"row_weights": row_weights, "observed": observed, "given": given}
    train, valid = _read_data(objective, train, valid, extras)
    trainer = kind(objective, train, batch_size, **options)
    if patience is None:
        patience = max(10, trainer.default_epochs() // 10)
    if epochs is None and time_budget is None:
        epochs = trainer.default_epochs()
    settings = {
        "method": method,
        "model": [type(model).__name__, trainer.layout() if checkpoint else None],
        "loss": None if loss is None else getattr(loss, "__qualname__", type(loss).__name__),
        "checksum of train": train.checksum,
        "checksum of valid": valid and valid.checksum,
        "batch_size": trainer.batch_size,
        "seed": team.first(read_seed(seed, generator)),
    } | {name: value if value is None else float(value) for name, value in options.items()}
    schedule = Schedule(epochs, time_budget, started, team)
    training = Training(trainer, valid, schedule, checkpoint, settings)
    return training.finish(as_count(patience, "patience"), progress)


def read_seed(seed: int, generator: torch.Generator | None) -> int:
    if generator is None:
        return as_count(seed, "seed", minimum=0)
    return int(torch.randint(2**31, (), device=device_of(generator), generator=generator))


def _checked_method(model: Any, method: str, options: dict[str, Any]) -> type[Trainer]:
    if not isinstance(model, Model):
        raise TypeError(
            f"`fit` trains a model, not a {type(model).__name__}. "
            "Wrap a circuit or network in `Squared` or `Monotone`."
        )
    if method not in _METHODS:
        raise ValueError(f'method is {method!r}. Choose "adam", "sweep" or "em".')
    parameters = inspect.signature(_METHODS[method]).parameters.values()
    known = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(
            f'`fit` has no option `{unknown[0]}` with method="{method}", whose own are '
            f"{', '.join(known)}."
        )
    return _METHODS[method]


def _read_data(
    objective: Objective, train: Any, valid: Any, extras: dict[str, Any]
) -> tuple[Data, Data | None]:
    extras = {name: array for name, array in extras.items() if array is not None}
    train = Data(train, "train", extras, objective.team)
    if valid is not None:
        shared = {name: array for name, array in extras.items() if is_shared_mask(name, array)}
        valid = Data(valid, "valid", shared, objective.team)
        check_conditions(train, valid)
    for data in (train, valid):
        if data and data.whole:
            objective.check(data.whole)
    return train, valid
