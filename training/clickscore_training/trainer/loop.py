"""The training loop that every model uses: epochs, early stopping and checkpoints."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clickscore.errors import InputError
from clickscore.memory import reuse_freed_memory
from clickscore.progress import progress, say
from clickscore.values.chunks import Indices
from clickscore_training.data.train_set import TrainSet
from clickscore_training.evaluation.predict import micro_batches, tensors
from clickscore_training.models.base import ClickModel
from clickscore_training.trainer.device import flush_denormals, seed_dropout
from clickscore_training.trainer.distributed import DistributedContext
from clickscore_training.trainer.feature_dropout import FeatureDropout
from clickscore_training.trainer.hyperparameters import Hyperparameters
from clickscore_training.trainer.loss import BatchLoss
from clickscore_training.trainer.optimizer import Optimizer
from clickscore_training.trainer.position_bias import PositionBiasEstimator

Validate = Callable[[ClickModel], dict[str, float | None]]

# Between checkpoints within an epoch. Less loses less to an interruption; more spends less time writing.
_CHECKPOINT_SECONDS = 120
# Rows from which batch norm's statistics are measured after an epoch. More are steadier; fewer are quicker.
_BATCH_NORM_ROWS = 16_384
_MIN_BATCH_NORM_BATCH = 1024  # of those rows; larger batches need fewer passes, and more memory
# The share by which validation loss must fall to count as a gain. More stops sooner; less trains on for tiny gains.
_MIN_GAIN = 1e-4
# What an epoch without a gain divides the learning rate by. More settles sooner; less keeps exploring for longer.
_LR_DIVISOR = 10
_MIN_LR_SCALE = 1e-3  # a lower floor allows finer steps, and more epochs that hardly move the weights


@dataclass
class History:
    """A fit's progress and metrics so far. Checkpoints store it by its field names."""

    epochs: list[dict[str, float | None]] = field(default_factory=list)  # each finished epoch's metrics
    # The learning rate's scale in each finished epoch, and in the next.
    rate_shares: list[float] = field(default_factory=lambda: [1.0])
    best_epoch: int = 0  # counted from 1
    best_loss: float = math.inf
    failures: int = 0  # epochs in a row without a gain
    step: int = 0  # within the epoch under way
    loss_sum: float = 0  # over that epoch's steps, on this rank
    rows: int = 0  # trained on so far, by all ranks
    seconds: float = 0  # spent in steps

    @property
    def rows_per_second(self) -> float:
        return self.rows / self.seconds


class _AllOutputs(nn.Module):
    """A model whose `forward` runs the networks of all its outputs, so that `update_bn` reaches them all."""

    def __init__(self, model: ClickModel) -> None:
        super().__init__()
        self.model = model
        self.train(model.training)

    def forward(self, ids: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.model.outputs(ids)


def _validation_loss(metrics: dict[str, float | None]) -> float:
    """Returns what early stopping lowers: the log loss for each impression, of its click and of any conversion."""
    click_loss, click_rate, conversion_loss = (
        metrics.get(name) or 0 for name in ("log_loss", "click_rate", "conversion_log_loss")
    )
    return click_loss + click_rate * conversion_loss


class TrainLoop:
    """Fits a model once, and leaves the best epoch's averaged weights in `model`.

    An interrupted fit resumes from `checkpoint`, to the same result. Every rank must build and run the loop.
    """

    def __init__(
        self,
        model: ClickModel,
        train_set: TrainSet,
        hparams: Hyperparameters,
        dist_context: DistributedContext,
        checkpoint: Path,
    ) -> None:
        self._model = model
        self._train_set = train_set
        self._hparams = hparams
        self._dist_context = dist_context
        self._checkpoint = checkpoint
        self._device = dist_context.device
        self._seed = hparams.training.seed
        self._feature_dropout = FeatureDropout(train_set, hparams.training.hide)
        self._position_bias: PositionBiasEstimator | None = None
        if model.bias:
            self._position_bias = PositionBiasEstimator(train_set, hparams.upstream_shift, self._seed)
            self._position_bias.initialize(model)
        dist_context.broadcast_weights(model)
        self._optimizer = Optimizer(model, hparams, train_set)
        self._history = History()
        self._best_weights: dict[str, Tensor] = {}
        self._saved_at = time.monotonic()
        saved = None
        if dist_context.is_rank_zero and checkpoint.exists():
            saved = torch.load(checkpoint, "cpu", weights_only=True)
        if state := dist_context.broadcast(saved):
            self._resume(state)

    @reuse_freed_memory()
    def run_with_early_stopping(self, validate: Validate) -> History:
        """Trains until `patience` epochs in a row bring no gain, or for `epochs`.

        The learning rate is cut after each epoch without a gain. Only rank zero calls `validate`.
        """
        history, training = self._history, self._hparams.training
        while len(history.epochs) < training.epochs and history.failures < training.patience:
            metrics = self._run_epoch()
            validation = validate(self._optimizer.average) if self._dist_context.is_rank_zero else {}
            metrics |= self._dist_context.broadcast(validation)
            loss = _validation_loss(metrics)
            lr_scale = history.rate_shares[-1]
            if loss < history.best_loss * (1 - _MIN_GAIN):
                history.failures = 0
            else:
                history.failures += 1
                lr_scale = max(lr_scale / _LR_DIVISOR, _MIN_LR_SCALE)
            self._end_epoch(metrics, is_best=loss < history.best_loss, next_lr_scale=lr_scale)
        return self._finish()

    @reuse_freed_memory()
    def replay(self, lr_scales: Sequence[float]) -> History:
        """Trains an epoch at each scale of the learning rate, as another fit found them, with no validation."""
        history = self._history
        while len(history.epochs) < len(lr_scales):
            history.rate_shares[-1] = lr_scales[len(history.epochs)]
            self._end_epoch(self._run_epoch(), is_best=True, next_lr_scale=0)
        return self._finish()

    def _run_epoch(self) -> dict[str, float | None]:
        """Runs an epoch, or the rest of a resumed one. Skips a batch that would give a rank fewer than two rows."""
        history, epoch = self._history, len(self._history.epochs)
        self._optimizer.set_lr_scale(history.rate_shares[-1])
        self._model.train()
        batches = self._train_set.batches(self._hparams.batch_size, np.random.default_rng([self._seed, epoch]))
        batches = (batch for batch in batches if len(batch) >= 2 * self._dist_context.world_size)
        with progress(f"epoch {epoch + 1}", self._train_set.rows_per_epoch) as advance, flush_denormals():
            for indices in islice(batches, history.step, None):
                started = time.perf_counter()
                random = self._reseed([self._seed, epoch, history.step + 1, self._dist_context.rank])
                self._model.zero_grad()
                self._backward(self._dist_context.local_rows(indices), random)
                self._dist_context.average_gradients(self._model)
                self._optimizer.step()
                if not math.isfinite(history.loss_sum):
                    raise InputError("the loss is no longer a number; lower training.learning_rate")
                history.step += 1
                history.rows += len(indices)
                history.seconds += time.perf_counter() - started
                advance(len(indices))
                if time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS:
                    self._save_checkpoint()
        self._update_batch_norm()
        if self._position_bias:
            self._optimizer.adjust(self._position_bias.update)
        return {"train_loss": history.loss_sum / max(history.step, 1)}

    def _reseed(self, seeds: list[int]) -> np.random.Generator:
        """Seeds dropout, and returns a NumPy generator seeded alike. So a checkpoint needs no generator's state."""
        seed_dropout(self._device, int(np.random.SeedSequence(seeds).generate_state(1)[0]))
        return np.random.default_rng(seeds)

    def _backward(self, indices: Indices, random: np.random.Generator) -> None:
        """Accumulates the gradient of the batch's loss, one micro-batch at a time.

        Only the logged rows' loss is added to the history, and not that of feature dropout's copies.
        """
        inputs, originals = self._feature_dropout.apply(self._train_set.inputs(indices), random)
        batch_loss = BatchLoss(self._train_set, self._hparams, indices, originals, self._device)
        for part in micro_batches(self._model, inputs):
            ids = tensors(part, self._device)
            with torch.autocast(self._device.type, torch.bfloat16, self._hparams.training.precision == "bfloat16"):
                outputs = self._model.outputs(ids)
            loss, logged_loss = batch_loss(outputs, self._model.logged_bias(ids))
            torch.autograd.backward(loss)
            self._history.loss_sum += logged_loss

    def _update_batch_norm(self) -> None:
        """Measures batch norm's statistics afresh for the averaged model.

        Running statistics trail far behind small embeddings, and the averaged weights have none.
        """
        size = max(self._hparams.batch_size, _MIN_BATCH_NORM_BATCH)
        random = self._reseed([self._seed])

        def sample() -> Iterator[dict[str, Tensor]]:
            for indices in islice(self._train_set.batches(size, random), max(1, _BATCH_NORM_ROWS // size)):
                inputs, _ = self._feature_dropout.apply(self._train_set.inputs(indices), random)
                for part in micro_batches(self._model, inputs):
                    yield tensors(part, self._device)

        torch.optim.swa_utils.update_bn(sample(), _AllOutputs(self._optimizer.average))

    def _end_epoch(self, metrics: dict[str, float | None], is_best: bool, next_lr_scale: float) -> None:
        history = self._history
        history.epochs.append(metrics)
        history.rate_shares.append(next_lr_scale)
        history.step, history.loss_sum = 0, 0
        if is_best:
            history.best_epoch, history.best_loss = len(history.epochs), _validation_loss(metrics)
            self._best_weights = deepcopy(self._optimizer.average.state_dict())
        self._save_checkpoint()
        titles = {"train_loss": "train loss", "log_loss": "valid log loss", "auc": "AUC"}
        titles |= {"conversion_log_loss": "conversion log loss", "conversion_auc": "conversion AUC"}
        figures = [f"{title} {metrics[name]:.5f}" for name, title in titles.items() if metrics.get(name)]
        say(f"epoch {len(history.epochs)}: {', '.join(figures)}, {history.rows_per_second:,.0f} rows/s")

    def _finish(self) -> History:
        self._model.load_state_dict(self._best_weights)
        self._model.eval().zero_grad()
        return self._history

    def _save_checkpoint(self) -> None:
        """Replaces the checkpoint atomically, on rank zero."""
        if not self._dist_context.is_rank_zero:
            return
        state = {
            "optimizer": self._optimizer.state_dict(),
            "history": asdict(self._history),
            "best": self._best_weights,
        }
        partial = self._checkpoint.with_suffix(".partial")
        torch.save(state, partial)
        partial.replace(self._checkpoint)
        self._saved_at = time.monotonic()

    def _resume(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        self._history, self._best_weights = History(**state["history"]), state["best"]
        say(f"resuming from the checkpoint after epoch {len(self._history.epochs)}, step {self._history.step}")
