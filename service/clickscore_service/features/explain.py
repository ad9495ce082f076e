"""`clickscore explain`: each feature's value, source and state, beside the score."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from clickscore.bundle.bundle import Bundle, repeat_context
from clickscore.encoding.encoder import Inputs
from clickscore.encoding.fields import Field
from clickscore.errors import InputError
from clickscore.runtime.session import Scores, probabilities
from clickscore.schema import Side
from clickscore.sources import FromMap, FromRecord
from clickscore.values.names import NameIndex
from clickscore_service.features.assembler import FeatureAssembler
from clickscore_service.features.encoded import EncodedRequest
from clickscore_service.features.row_group import RowGroup
from clickscore_service.settings import CacheSettings
from clickscore_service.stores.base import FeatureStore, Found, Wanted
from clickscore_service.stores.record_format import cells_of

_ROWS_PER_RUN = 128  # more needs fewer runs, and fewer needs less memory


class _RecordingStore(FeatureStore):
    """Keeps what the store answered, so that what is shown is what was scored."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store
        self.seen: dict[tuple[str, str | None], dict[str, Any]] = {}

    def has(self, entity: str) -> bool:
        return self._store.has(entity)

    async def read(self, wanted: Wanted) -> Found:
        found = await self._store.read(wanted)
        for entity, keys in wanted.items():
            for key, stored in zip(keys, found[entity], strict=True):
                self.seen[entity, key] = (stored and cells_of(stored)) or {}
        return found


async def explain(
    bundle: Bundle, store: FeatureStore, context: dict[str, Any], candidates: list[Any]
) -> dict[str, Any]:
    store.prepare(bundle.schema)
    witness = _RecordingStore(store)
    lookup = FeatureAssembler(bundle.encoder, witness, CacheSettings(bytes=0))
    try:
        gathered = await lookup.gather(context, candidates)
    finally:
        await store.close()
    encoded = await lookup.encode(gathered)
    if not encoded.rows:
        raise InputError("the request has no candidates, so there is no score to explain")

    def described(sheet: RowGroup, states: Sequence[dict[str, str]]) -> Iterator[list[dict[str, Any]]]:
        origins = {name: list(_origins(bundle, name, sheet, gathered.context, witness)) for name in states[0]}
        for row, own in enumerate(states):
            yield [{"feature": name, **origins[name][row], "state": state} for name, state in own.items()]

    scores, states = _scores_and_states(bundle, encoded)
    explained: dict[int, dict[str, Any]] = {}
    for sheet in gathered.candidates:
        rows = described(sheet, [states[len(explained) + row] for row in range(len(sheet.positions))])
        for position, features in zip(sheet.positions, rows, strict=True):
            explained[position] = {"score": float(scores[len(explained)]), "features": features}
    biases = [
        {
            "feature": name,
            "value": feature.default,
            "source": "default",
            "state": _state(field, field.encode(feature.default)),
        }
        for name, feature in bundle.schema.bias.items()
        for field in [bundle.encoder.fields[name]]
    ]
    return {
        "context": next(described(gathered.context, [_states(bundle, "context", encoded.context, 0)])) + biases,
        "candidates": [explained[position] for position in range(encoded.rows)],
    } | gathered.report.notes()


def _scores_and_states(bundle: Bundle, encoded: EncodedRequest) -> tuple[Scores, dict[int, dict[str, str]]]:
    """By encoded row."""
    scores = np.empty(encoded.rows)
    states: dict[int, dict[str, str]] = {}
    for rows in bundle.batch_limits.groups(encoded.lengths(), encoded.rows, _ROWS_PER_RUN):
        candidates = encoded.candidates(rows)
        scores[rows] = probabilities(
            bundle.rows_session.logits(repeat_context(encoded.context, len(rows)) | candidates)
        )
        states |= {row: _states(bundle, "candidate", candidates, at) for at, row in enumerate(rows.tolist())}
    return scores, states


def _states(bundle: Bundle, side: Side, inputs: Inputs, row: int) -> dict[str, str]:
    return {
        field.name: _state(field, inputs[spec.name][row, columns])
        for spec in bundle.encoder.input_specs([side])
        for field, columns in spec.columns()
    }


def _origins(
    bundle: Bundle, name: str, sheet: RowGroup, context: RowGroup, witness: _RecordingStore
) -> Iterator[dict[str, Any]]:
    source = bundle.schema.sources[name]
    if name in sheet.form.inline:
        origin = "default" if sheet.form.inline[name] is None else "request"
        yield from ({"value": value, "source": origin} for value in sheet.inline(name))
    elif isinstance(source, FromMap):
        origin = "request" if source.map in context.form.inline else "store"
        for key, value in zip(sheet.raw(source.key), sheet.map_values(name, context), strict=True):
            yield {"value": value, "source": origin if key in context.raw(source.map)[0] else "default"}
    elif isinstance(source, FromRecord):
        for key in sheet.raw(source.key):
            cells = witness.seen.get((source.entity, key), {})
            spelled = NameIndex(cells).find(source.stored_name)
            yield (
                {"value": None, "source": "default"}
                if spelled is None
                else {"value": cells[spelled], "source": "store"}
            )


def _state(field: Field, rows: Any) -> str:
    return "missing" if rows[0] == field.missing else "unseen" if np.isin(field.unseen, rows) else "known"


def as_text(explanation: dict[str, Any]) -> str:
    sections = {"context": explanation["context"]} | {
        f"candidates[{position}]: score {candidate['score']:.6g}": candidate["features"]
        for position, candidate in enumerate(explanation["candidates"])
    }
    width = max(len(row["feature"]) for rows in sections.values() for row in rows)
    lines = [f"{explanation['model']} version {explanation['version']}"]
    for title, rows in sections.items():
        lines += ["", title]
        lines += [
            f"  {row['feature']:{width}}  {row['source']:7}  {row['state']:7}  "
            f"{json.dumps(row['value'], ensure_ascii=False)}"
            for row in rows
        ]
    notes = [
        f"{kind}: {json.dumps(explanation[kind])}"
        for kind in ("missing", "invalid", "incomplete", "ignored")
        if kind in explanation
    ]
    return "\n".join(lines + (["", *notes] if notes else []))
