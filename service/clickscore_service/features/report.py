"""What a reply says about the features behind its scores."""

from collections.abc import Iterable, Sequence
from typing import Any

from clickscore_service import metrics
from clickscore_service.features.records import Problem

_MOST_IGNORED_NAMES = 100


class Report:
    def __init__(self) -> None:
        self._listed: dict[str, dict[str, dict[Any, None]]] = {}  # kind -> entity -> keys or columns
        self._ignored: dict[str, None] = {}
        self.degraded = False

    def ignore(self, names: Sequence[str]) -> None:
        if len(self._ignored) < _MOST_IGNORED_NAMES:
            self._ignored.update(dict.fromkeys(name[:200] for name in names[:_MOST_IGNORED_NAMES]))

    def add(self, entity: str, problems: Iterable[Problem | None], keys: Iterable[object]) -> None:
        """`keys` are as the caller wrote them."""
        for problem, key in zip(problems, keys, strict=True):
            if problem:
                metrics.record_problems.labels(entity, problem.kind).inc()
                if problem.kind != "incomplete":
                    self._list(problem.kind, entity, [key])
                if problem.columns:
                    self._list("incomplete", entity, problem.columns)

    def _list(self, kind: str, entity: str, items: Iterable[object]) -> None:
        self._listed.setdefault(kind, {}).setdefault(entity, {}).update(dict.fromkeys(items))

    def notes(self) -> dict[str, Any]:
        """Only what there is to say."""
        notes: dict[str, Any] = {
            kind: {entity: list(items) for entity, items in by_entity.items()}
            for kind, by_entity in self._listed.items()
        }
        if self._ignored:
            notes["ignored"] = list(self._ignored)
        if self.degraded:
            notes["degraded"] = True
        return notes
