"""The one training loop."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clickscore.errors import InputError
from clickscore.memory import reusing_freed_memory
from clickscore.progress import progress, say
from clickscore.values.chunks import Indices
from clickscore_training.data.train_set import TrainSet
from clickscore_training.evaluation.predict import micro_batches, tensors
from clickscore_training.models.base import ClickModel
from clickscore_training.trainer.device import flushing_denormals, seed_dropout
from clickscore_training.trainer.distributed import DistributedContext, accumulating
from clickscore_training.trainer.feature_dropout import FeatureDropout
from clickscore_training.trainer.hyperparameters import Hyperparameters
from clickscore_training.trainer.optimizer import Optimizer
from clickscore_training.trainer.position_bias import BiasTerms

Validate = Callable[[ClickModel], dict[str, float | None]]

_CHECKPOINT_SECONDS = 120
_BATCH_NORM_ROWS = 16_384
_LEAST_GAIN = 1e-4  # of the validation loss


@dataclass
class History:
    epochs: list[dict[str, float | None]] = field(default_factory=list)
    rate_shares: list[float] = field(default_factory=lambda: [1.0])  # for each epoch so far, and the next
    best_epoch: int = 0
    best_loss: float = math.inf
    failures: int = 0  # epochs in a row without a gain
    step: int = 0  # within the epoch under way
    loss_sum: float = 0
    rows: int = 0
    seconds: float = 0

    @property
    def rows_per_second(self) -> float:
        return self.rows / self.seconds


class TrainLoop:
    """Leaves the best weights in `model`. An interrupted fit resumes from `checkpoint`, to the same result."""

    def __init__(
        self, model: ClickModel, stage: TrainSet, recipe: Hyperparameters, team: DistributedContext, checkpoint: Path
    ) -> None:
        self._model, self._stage, self._recipe, self._checkpoint = model, stage, recipe, checkpoint
        self._team, self._device, self._seed = team, team.device, recipe.training.seed
        self._hiding = FeatureDropout(stage, recipe.training.hide)
        self._bias = BiasTerms(stage, recipe.upstream_shift, self._seed) if model.bias else None
        if self._bias:
            self._bias.start(model)
        self._optimizer = Optimizer(model, recipe, stage)
        self._synchronised, self._history = team.synchronised(model), History()
        self._best: dict[str, Tensor] = {}
        self._saved_at = time.monotonic()
        saved = torch.load(checkpoint, "cpu", weights_only=True) if team.is_rank_zero and checkpoint.exists() else None
        if state := team.broadcast(saved):
            self._resume(state)

    @reusing_freed_memory()
    def until_no_gain(self, validate: Validate) -> History:
        """Divide the learning rate by 10 after each epoch that brings no gain, and stop after `patience`."""
        history, training = self._history, self._recipe.training
        while len(history.epochs) < training.epochs and history.failures < training.patience:
            measured = self._epoch()
            measured |= self._team.broadcast(validate(self._optimizer.average) if self._team.is_rank_zero else {})
            loss, share = measured["log_loss"] or 0, history.rate_shares[-1]
            gained = loss < history.best_loss * (1 - _LEAST_GAIN)
            history.failures = 0 if gained else history.failures + 1
            self._end_epoch(measured, loss < history.best_loss, share if gained else max(share / 10, 1e-3))
        return self._finish()

    @reusing_freed_memory()
    def replay(self, rate_shares: Sequence[float]) -> History:
        """Follow a schedule that another fit found, with no validation."""
        history = self._history
        while len(history.epochs) < len(rate_shares):
            history.rate_shares[-1] = rate_shares[len(history.epochs)]
            self._end_epoch(self._epoch(), is_best=True, next_share=0)
        return self._finish()

    def _epoch(self) -> dict[str, float | None]:
        history, epoch = self._history, len(self._history.epochs)
        self._optimizer.set_rate(history.rate_shares[-1])
        self._model.train()
        batches = self._stage.batches(self._recipe.batch_size, np.random.default_rng([self._seed, epoch]))
        with progress(f"epoch {epoch + 1}", self._stage.rows) as advance, flushing_denormals():
            for rows in islice((each for each in batches if len(each) >= 2 * self._team.size), history.step, None):
                started = time.perf_counter()
                random = self._seeded([self._seed, epoch, history.step + 1, self._team.rank])
                self._optimizer.step(self._losses(self._team.own_part(rows), random))
                if not math.isfinite(history.loss_sum):
                    raise InputError("the loss is no longer a number; lower training.learning_rate")
                history.step, history.rows = history.step + 1, history.rows + len(rows)
                history.seconds += time.perf_counter() - started
                advance(len(rows))
                if time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS:
                    self._save()
        self._measure_batch_norm()
        if self._bias:
            self._optimizer.adjust(self._bias.update)
        return {"train_loss": history.loss_sum / max(history.step, 1)}

    def _seeded(self, seeds: list[int]) -> np.random.Generator:
        """A generator, with dropout's seeded alike. So a checkpoint needs no state of any process's generators."""
        seed_dropout(self._device, int(np.random.SeedSequence(seeds).generate_state(1)[0]))
        return np.random.default_rng(seeds)

    def _losses(self, rows: Indices, random: np.random.Generator) -> Iterator[Tensor]:
        """Each micro-batch's share of the loss of the rows, and of the copies after them that hide something.

        The rows' own loss is added to the history.
        """
        inputs, originals = self._hiding.apply(self._stage.inputs(rows), random)
        clicks, weights = (torch.from_numpy(each).to(self._device) for each in self._stage.labels(rows))
        copied, labels = torch.from_numpy(originals).to(self._device), self._targets(rows, clicks.float())
        weights = torch.cat([weights, weights[copied]]) / self._stage.mean_weight
        parts, served_so_far, start = list(micro_batches(self._model, inputs)), torch.zeros_like(weights), 0
        for part in parts:
            ids = tensors(part, self._device)
            with (
                nullcontext() if part is parts[-1] else accumulating(self._synchronised),
                torch.autocast(self._device.type, torch.bfloat16, self._recipe.training.precision == "bfloat16"),
            ):
                served = self._synchronised(ids).float() + self._recipe.logit_shift
            own, logged = slice(start, start + len(served)), max(len(rows) - start, 0)
            served_so_far[own], start = served.detach(), own.stop
            logits = torch.cat([(served + self._model.logged_bias(ids))[:logged], served[logged:]])
            targets = torch.cat([labels, served_so_far[copied].sigmoid()])[own]
            losses = nn.functional.binary_cross_entropy_with_logits(logits, targets, weights[own], reduction="none")
            losses = losses / len(rows)
            yield losses.sum()
            self._history.loss_sum += losses[:logged].sum().item()

    def _targets(self, rows: Indices, clicks: Tensor) -> Tensor:
        if self._stage.teacher_logits is None:
            return clicks
        taught = torch.from_numpy(self._stage.teacher_logits[rows]).to(clicks) + self._recipe.logit_shift
        return clicks.lerp(taught.sigmoid(), self._recipe.training.teacher_share)

    def _measure_batch_norm(self) -> None:
        """Running statistics trail far behind small embeddings, and the averaged weights have none."""
        size = max(self._recipe.batch_size, 1024)
        random = self._seeded([self._seed])

        def hidden(rows: Indices) -> Iterator[dict[str, Tensor]]:
            for part in micro_batches(self._model, self._hiding.apply(self._stage.inputs(rows), random)[0]):
                yield tensors(part, self._device)

        batches = islice(self._stage.batches(size, random), max(1, _BATCH_NORM_ROWS // size))
        torch.optim.swa_utils.update_bn(chain.from_iterable(map(hidden, batches)), self._optimizer.average)

    def _end_epoch(self, measured: dict[str, float | None], is_best: bool, next_share: float) -> None:
        history = self._history
        history.epochs.append(measured)
        history.rate_shares.append(next_share)
        history.step, history.loss_sum = 0, 0
        if is_best:
            history.best_epoch, history.best_loss = len(history.epochs), measured.get("log_loss") or 0
            self._best = deepcopy(self._optimizer.average.state_dict())
        self._save()
        labels = {"train_loss": "train loss", "log_loss": "valid log loss", "auc": "AUC"}
        figures = [f"{label} {measured[name]:.5f}" for name, label in labels.items() if measured.get(name)]
        say(f"epoch {len(history.epochs)}: {', '.join(figures)}, {history.rows_per_second:,.0f} rows/s")

    def _finish(self) -> History:
        self._model.load_state_dict(self._best)
        self._model.eval().zero_grad()
        return self._history

    def _save(self) -> None:
        if not self._team.is_rank_zero:
            return
        state = {
            "optimizer": self._optimizer.state_dict(),
            "history": asdict(self._history),
            "best": self._best,
        }
        unfinished = self._checkpoint.with_suffix(".partial")
        torch.save(state, unfinished)
        unfinished.replace(self._checkpoint)
        self._saved_at = time.monotonic()

    def _resume(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        self._history, self._best = History(**state["history"]), state["best"]
        say(f"resuming from the checkpoint after epoch {len(self._history.epochs)}, step {self._history.step}")
