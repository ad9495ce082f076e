"""What a reply says about the features behind its scores."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from clickscore_service.features.record_encoder import RecordProblem
from clickscore_service.observability import metrics

# A reply echoes the caller's ignored names. Higher limits show more of them, and let a request make its reply larger.
_MAX_IGNORED_NAMES = 100  # taken from one group, and no group is added once there are this many
_MAX_IGNORED_NAME_LENGTH = 200


class FeatureWarnings:
    """Collects one request's warnings: records with problems, ignored names, a failed store and stale history."""

    def __init__(self) -> None:
        # kind -> entity -> canonical key -> the key as sent. For `incomplete`, the absent columns take the keys' place.
        self._problems: dict[str, dict[str, dict[str, object]]] = {}
        self._ignored: dict[str, None] = {}  # an ordered set
        self.degraded = False
        self.stale_history: float | None = None  # the seconds since its refresh

    def add_ignored(self, names: Sequence[str]) -> None:
        """List names that the caller sent and the model does not use."""
        if len(self._ignored) < _MAX_IGNORED_NAMES:
            self._ignored.update(dict.fromkeys(name[:_MAX_IGNORED_NAME_LENGTH] for name in names[:_MAX_IGNORED_NAMES]))

    def add_problems(
        self,
        entity: str,
        problems: Sequence[RecordProblem | None],
        canonical_keys: Sequence[str],
        sent_keys: Iterable[object],
    ) -> None:
        """List the problems of some rows' records, and count them in the metrics. The sequences have an item a row.

        A key is listed once, as the caller first wrote it.
        """
        for distinct, count in Counter(filter(None, problems)).items():
            metrics.record_problems.labels(entity, distinct.kind).inc(count)
            if distinct.absent_columns:
                self._entries("incomplete", entity).update(
                    zip(distinct.absent_columns, distinct.absent_columns, strict=True)
                )
        for problem, canonical_key, sent_key in zip(problems, canonical_keys, sent_keys, strict=True):
            if problem and problem.kind != "incomplete":
                self._entries(problem.kind, entity).setdefault(canonical_key, sent_key)

    def _entries(self, kind: str, entity: str) -> dict[str, object]:
        return self._problems.setdefault(kind, {}).setdefault(entity, {})

    def reply_fields(self) -> dict[str, Any]:
        """The reply's fields for these warnings, without those that are empty."""
        fields: dict[str, Any] = {}
        for kind, by_entity in self._problems.items():
            fields[kind] = {entity: list(entries.values()) for entity, entries in by_entity.items()}
        if self._ignored:
            fields["ignored"] = list(self._ignored)
        if self.degraded:
            fields["degraded"] = True
        if self.stale_history:
            fields["stale_history"] = self.stale_history
        return fields
