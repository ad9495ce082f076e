"""The metrics that training records in a bundle's manifest."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer


class _Metrics(BaseModel):
    """The base of stored metrics. Only fields that were set are written, and unknown ones are kept."""

    model_config = ConfigDict(frozen=True, extra="allow")

    @model_serializer(mode="wrap")
    def _without_unset(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if name in self.model_fields_set}


class Accuracy(_Metrics):
    """A model's accuracy on some rows. None stands for a figure that they cannot give, such as one class's AUC."""

    auc: float | None = None
    log_loss: float | None = None
    predicted_over_observed: float | None = None
    click_rate: float | None = None
    rows: int = 0
    clicks: int = 0


class ConversionAccuracy(_Metrics):
    """The accuracy of the conversion output, on held-out clicks that are older than `data.conversion_delay`."""

    auc: float | None = None
    log_loss: float | None = None
    predicted_over_observed: float | None = None
    conversion_rate: float | None = None
    clicks: int = 0
    conversions: int = 0


class SplitAccuracy(Accuracy):
    """The accuracy on the validation or the test rows, and on the cold-start slices of them."""

    new_keys: Accuracy = Accuracy()  # rows with a key that training never saw
    no_record: Accuracy = Accuracy()  # rows with an entity that has no record
    conversion: ConversionAccuracy | None = None


class MeasuredRate(_Metrics):
    """A rate among the training rows, with its sampling noise."""

    mean: float
    error: float = 0  # the standard error


class QuantizationCheck(_Metrics):
    """What int8 or float16 changed on the validation rows."""

    precision: str
    auc_lost: float
    clicks_changed: float  # as a share of the predicted clicks
    conversion_auc_lost: float | None = None
    conversions_changed: float | None = None
    largest_logit_error: float  # of either output
    logit_tolerance: float  # what a server allows those graphs, on the golden requests


class TrainingMetrics(_Metrics):
    """The manifest's `metrics`."""

    valid: SplitAccuracy
    test: SplitAccuracy | None
    click_rate: MeasuredRate  # before non-clicks were sampled down
    conversion_rate: MeasuredRate | None = None  # among the clicks whose conversions were learned
    rows_per_second: float = 0
    best_epoch: int = 0
    epochs: list[dict[str, int | float | None]] = Field(default_factory=list)  # `train_loss`, and an Accuracy's figures
    joins: dict[str, float] = Field(default_factory=dict)  # by entity, the share of rows that its table matched
    refitted: bool = False  # whether the published weights went on to learn from the validation rows
    warm_start: int | None = None  # the version that it started from
    teacher: int | None = None  # the version that it was distilled from
    reduced: QuantizationCheck | None = None
    valid_rows_digest: str | None = None  # in format 1 only
