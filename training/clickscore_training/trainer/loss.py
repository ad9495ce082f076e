"""The loss of one batch: on the click, and with conversions also on click x conversion, as in ESMM.

Both are taken over all impressions, as they were sampled. Sampling non-clicks multiplies the odds of a click, and
leaves the probability of a conversion given a click as it is. So only the click's logit is shifted.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from clickscore.runtime.outputs import CONVERSION_LOGIT, LOGIT
from clickscore.values.chunks import Indices
from clickscore_training.data.conversion_split import is_learned
from clickscore_training.data.train_set import TrainSet
from clickscore_training.trainer.hyperparameters import Hyperparameters


def joint_logits(clicks: Tensor, conversions: Tensor) -> Tensor:
    """Returns the logit of sigmoid(a) * sigmoid(b), which is -log(exp(-a) + exp(-b) + exp(-a - b))."""
    return -torch.stack([-clicks, -conversions, -clicks - conversions]).logsumexp(dim=0)


class BatchLoss:
    """One batch's loss. Call it on each micro-batch, in order.

    The batch is the logged rows at `indices`, followed by the copies that feature dropout made of `originals`. A logged
    row's logit includes its position bias, and its target is its label, blended with any teacher's probability. A
    copy's target is its original's served probability. A row that teaches no conversion has a weight of zero for
    those, so that every parameter has a gradient in every step.
    """

    def __init__(
        self, train_set: TrainSet, hparams: Hyperparameters, indices: Indices, originals: Indices, device: torch.device
    ) -> None:
        self._shift, self._num_logged = hparams.logit_shift, len(indices)
        self._originals = torch.from_numpy(originals).to(device)
        terms = {LOGIT: train_set.labels(indices)}
        if train_set.has_conversions:
            labels = train_set.all_labels(indices)
            is_known = is_learned(labels, train_set.conversions_until)
            terms[CONVERSION_LOGIT] = labels.conversions > 0, labels.weights * is_known
        teacher = {name: torch.from_numpy(logits[indices]).float() for name, logits in train_set.teacher_logits.items()}
        teacher = self._event_logits(teacher) if teacher else {}
        # By output: the logged rows' targets, all rows' weights, and the served logits so far.
        self._targets, self._weights, self._served = {}, {}, {}
        for name, (events, row_weights) in terms.items():
            targets, weights = torch.from_numpy(events).float(), torch.from_numpy(row_weights).to(device)
            if name in teacher:
                targets = targets.lerp(teacher[name].sigmoid(), hparams.training.teacher_share)
            self._targets[name] = targets.to(device)
            self._weights[name] = torch.cat([weights, weights[self._originals]]) / train_set.mean_weight
            self._served[name] = torch.zeros_like(self._weights[name])
        self._start = 0

    def _event_logits(self, outputs: dict[str, Tensor], bias: Tensor | None = None) -> dict[str, Tensor]:
        """Returns the logits among the sampled impressions: of a click, and of a click that converts."""
        clicks = outputs[LOGIT].float() + self._shift
        logits = {LOGIT: clicks if bias is None else clicks + bias}
        if CONVERSION_LOGIT in outputs:
            logits[CONVERSION_LOGIT] = joint_logits(logits[LOGIT], outputs[CONVERSION_LOGIT].float())
        return logits

    def __call__(self, outputs: dict[str, Tensor], logged_bias: Tensor | int) -> tuple[Tensor, float]:
        """Returns the next rows' part of the loss, and how much of that is the logged rows'."""
        span = slice(self._start, self._start + len(outputs[LOGIT]))
        num_logged = max(self._num_logged - self._start, 0)  # logged rows from here on; they may run past this part
        self._start = span.stop
        served = self._event_logits(outputs)
        logged = self._event_logits(outputs, logged_bias) if isinstance(logged_bias, Tensor) else served
        terms = []
        for name, labels in self._targets.items():
            self._served[name][span] = served[name].detach()  # an original comes before its copy, so it is in time
            logits = torch.cat([logged[name][:num_logged], served[name][num_logged:]])
            targets = torch.cat([labels, self._served[name][self._originals].sigmoid()])[span]
            terms.append(binary_cross_entropy_with_logits(logits, targets, self._weights[name][span], reduction="none"))
        losses = sum(terms[1:], terms[0]) / self._num_logged
        return losses.sum(), losses[:num_logged].sum().item()
