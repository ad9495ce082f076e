"""What a reply says about the features behind its scores."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from clickscore_service.features.record_encoder import RecordProblem
from clickscore_service.observability import metrics

_MOST_IGNORED_NAMES = 100


class FeatureWarnings:
    def __init__(self) -> None:
        self._listed: dict[str, dict[str, dict[str, object]]] = {}  # kind -> entity -> keys or columns
        self._ignored: dict[str, None] = {}
        self.degraded = False

    def ignore(self, names: Sequence[str]) -> None:
        if len(self._ignored) < _MOST_IGNORED_NAMES:
            self._ignored.update(dict.fromkeys(name[:200] for name in names[:_MOST_IGNORED_NAMES]))

    def add(
        self, entity: str, problems: Sequence[RecordProblem | None], texts: Sequence[str], keys: Iterable[object]
    ) -> None:
        """`keys` are as the caller wrote them, and `texts` their canonical form."""
        for found, count in Counter(filter(None, problems)).items():
            metrics.record_problems.labels(entity, found.kind).inc(count)
            if found.columns:
                self._list("incomplete", entity).update(zip(found.columns, found.columns, strict=True))
        for problem, text, key in zip(problems, texts, keys, strict=True):
            if problem and problem.kind != "incomplete":
                self._list(problem.kind, entity).setdefault(text, key)

    def _list(self, kind: str, entity: str) -> dict[str, object]:
        return self._listed.setdefault(kind, {}).setdefault(entity, {})

    def notes(self) -> dict[str, Any]:
        """Only what there is to say."""
        notes: dict[str, Any] = {}
        for kind, by_entity in self._listed.items():
            notes[kind] = {entity: list(items.values()) for entity, items in by_entity.items()}
        if self._ignored:
            notes["ignored"] = list(self._ignored)
        if self.degraded:
            notes["degraded"] = True
        return notes
