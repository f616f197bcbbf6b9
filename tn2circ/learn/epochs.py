"""The loop over epochs that all methods share."""

import dataclasses
from typing import Any

import numpy as np
from torch import Tensor

from tn2circ.learn import checkpoints
from tn2circ.learn.data import Data, check_conditions
from tn2circ.learn.objective import NotFinite, Sums
from tn2circ.learn.schedule import History, OutOfTime, Schedule
from tn2circ.learn.trainer import Trainer
from tn2circ.storage.atomic import PathLike

_SCORED_ROWS = 8192  # at a time


class Training:
    """It scores each epoch, keeps the best parameters, and resumes from a checkpoint at `path`."""

    def __init__(
        self,
        trainer: Trainer,
        valid: Data | None,
        schedule: Schedule,
        path: PathLike | None,
        settings: dict[str, Any],
    ) -> None:
        self._trainer, self._valid, self._schedule = trainer, valid, schedule
        self._path, self._settings, self._team = path, settings, trainer.objective.team
        self._history, self._best = History(), trainer.result()
        state = checkpoints.read(path, settings) if path and not self._team.rank else None
        if state or self._team.size > 1:  # all processes start from the first one's parameters
            state = self._team.first(state or self._state())
            trainer.restore(state["trainer"])
            self._history, self._best = History(**state["history"]), state["best"]
            schedule.started -= sum(self._history.seconds[-1:])

    def finish(self, patience: int, progress: bool | None) -> History:
        history, schedule, trainer = self._history, self._schedule, self._trainer
        schedule.show(progress)
        try:
            if not len(history):
                score = self._score(self._best, "At the start")
                history.best_valid = score if trainer.may_keep_start else None
                self._save()
            while not history.stopped:
                if schedule.epochs is not None and len(history) >= schedule.epochs:
                    schedule.bar.update(1 - schedule.bar.n)
                    history.stopped = "epochs"
                elif len(history) - history.best_epoch >= patience:
                    history.stopped = "patience"
                else:
                    self._epoch()
        except KeyboardInterrupt:
            history.stopped = "interrupt"
        except Exception as error:
            if isinstance(error, NotFinite) or self._valid is None:
                self._best = trainer.good
            raise
        finally:
            schedule.bar.close()
            trainer.install(self._best)
        return history

    def _epoch(self) -> None:
        history, schedule, trainer = self._history, self._schedule, self._trainer
        schedule.epoch, steps, trainer.sums = len(history), trainer.steps, Sums()
        seeds = np.random.SeedSequence([self._settings["seed"], len(history)])
        try:
            trainer.epoch(int(seeds.generate_state(1)[0]), schedule)
        except (OutOfTime, KeyboardInterrupt) as stop:
            history.stopped = "time" if isinstance(stop, OutOfTime) else "interrupt"
            # The other processes may be anywhere in a step, so none waits for them.
            is_stranded = self._team.size > 1 and history.stopped == "interrupt"
            if is_stranded or trainer.steps == steps:
                return
        result = trainer.result()
        if history.stopped and not trainer.sums.weight:  # a sweep that was cut short
            loss = self._loss(trainer.data, result, f"After step {trainer.steps}")
        else:
            loss = trainer.sums.mean("train")
        score = self._score(result, f"After step {trainer.steps}")
        history.steps = trainer.steps
        history.train.append(loss)
        history.seconds.append(schedule.seconds)
        history.valid += [] if score is None else [score]
        if score is None or history.best_valid is None or score < history.best_valid:
            self._best, history.best_epoch, history.best_valid = result, len(history), score
        text = f"epoch {len(history)}, train {loss:.5g}"
        text += "" if score is None else f", valid {score:.5g}"
        schedule.bar.set_postfix_str(text, refresh=False)
        if not history.stopped:
            self._save()

    def _score(self, parameters: list[Tensor], when: str) -> float | None:
        if self._valid is None:
            return None
        before = self._schedule.seconds
        score = self._loss(self._valid, parameters, when)
        check_conditions(self._trainer.data, self._valid)  # a loader's show only once it is read
        self._schedule.reserve = self._schedule.seconds - before
        return score

    def _loss(self, data: Data, parameters: list[Tensor], when: str) -> float:
        with self._trainer.trying(parameters):
            return self._trainer.objective.mean(data.batches(_SCORED_ROWS), data.name, when)

    def _state(self) -> dict[str, Any]:
        history = dataclasses.asdict(self._history)
        return {"trainer": self._trainer.state(), "history": history, "best": self._best}

    def _save(self) -> None:
        if self._path and not self._team.rank:
            checkpoints.write(self._path, self._settings, self._state())
