"""`clickscore explain`: each feature's value, source and state, beside the score.

The source is the request, the store, the history or a default. The state is known, missing or unseen.
"""

import json
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from clickscore.bundle.bundle import Bundle, repeat_context
from clickscore.encoding.encoder import Inputs
from clickscore.encoding.fields import Field
from clickscore.errors import InputError
from clickscore.runtime.outputs import SCORE_NAMES
from clickscore.runtime.session import Scores, probabilities
from clickscore.schema import Side
from clickscore.sources import FromHistory, FromMap, FromRecord
from clickscore.values.names import NameIndex
from clickscore_service.features.assembler import FeatureAssembler
from clickscore_service.features.encoded import EncodedRequest
from clickscore_service.features.row_group import RowGroup
from clickscore_service.settings import CacheSettings
from clickscore_service.stores.base import FeatureStore, KeysByEntity, StoredByEntity, parse_record

_ROWS_PER_RUN = 128  # more needs fewer runs, and fewer needs less memory
_SHOWN_FLOATS = 4  # of a vector, in a terminal; more tell vectors apart better, and fewer keep to one line


class _RecordingStore(FeatureStore):
    """Wraps a store and keeps the records that it returned, so that what is shown is what was scored."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store
        self.records: dict[tuple[str, str | None], dict[str, Any]] = {}  # by entity and key; empty if absent or bad

    def has(self, entity: str) -> bool:
        return self._store.has(entity)

    async def read_markers(self, entities: Collection[str]) -> list[bytes | None]:
        return await self._store.read_markers(entities)

    async def read(self, wanted: KeysByEntity) -> StoredByEntity:
        found = await self._store.read(wanted)
        for entity, keys in wanted.items():
            for key, stored in zip(keys, found[entity], strict=True):
                self.records[entity, key] = (stored and parse_record(stored)) or {}
        return found


async def explain(
    bundle: Bundle, store: FeatureStore, context: dict[str, Any], candidates: list[Any]
) -> dict[str, Any]:
    """Score a request through the server's own assembler, and describe each feature of each row. Closes `store`."""
    store.prepare(bundle.schema)
    recorder = _RecordingStore(store)
    assembler = FeatureAssembler(bundle.encoder, recorder, CacheSettings(bytes=0))
    try:
        if assembler.history_age:
            await assembler.history_age.update()
        fetched = await assembler.fetch(context, candidates)
    finally:
        await store.close()
    encoded = await assembler.encode(fetched)
    if not encoded.num_rows:
        raise InputError("the request has no candidates, so there is no score to explain")

    def describe_rows(group: RowGroup, states: Sequence[dict[str, str]]) -> Iterator[list[dict[str, Any]]]:
        origins = {name: list(_origins(bundle, name, group, fetched.context, recorder)) for name in states[0]}
        for index, row_states in enumerate(states):
            yield [{"feature": name, **origins[name][index], "state": state} for name, state in row_states.items()]

    scores, states = _scores_and_states(bundle, encoded)
    explained: dict[int, dict[str, Any]] = {}  # by index in the request; its size is the index of the next encoded row
    for group in fetched.candidates:
        descriptions = describe_rows(group, [states[len(explained) + offset] for offset in range(len(group.indices))])
        for index, features in zip(group.indices, descriptions, strict=True):
            row_scores = {name: float(column[len(explained)]) for name, column in scores.items()}
            explained[index] = {**row_scores, "features": features}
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
        "context": next(describe_rows(fetched.context, [_row_states(bundle, "context", encoded.context, 0)])) + biases,
        "candidates": [explained[index] for index in range(encoded.num_rows)],
    } | fetched.warnings.reply_fields()


def _scores_and_states(bundle: Bundle, encoded: EncodedRequest) -> tuple[dict[str, Scores], dict[int, dict[str, str]]]:
    """Each candidate's scores and its features' states, by the index of its encoded row."""
    scores = {SCORE_NAMES[name]: np.empty(encoded.num_rows) for name in bundle.manifest.outputs}
    states: dict[int, dict[str, str]] = {}
    for indices in bundle.batch_limits.groups(encoded.list_lengths(), encoded.num_rows, _ROWS_PER_RUN):
        candidates = encoded.candidate_inputs(indices)
        outputs = bundle.rows_session.outputs(repeat_context(encoded.context, len(indices)) | candidates)
        for name, logits in outputs.items():
            scores[SCORE_NAMES[name]][indices] = probabilities(logits)
        states |= {
            index: _row_states(bundle, "candidate", candidates, offset) for offset, index in enumerate(indices.tolist())
        }
    return scores, states


def _row_states(bundle: Bundle, side: Side, inputs: Inputs, index: int) -> dict[str, str]:
    """The state of each of a side's features in one row of `inputs`."""
    return {
        field.name: _state(field, inputs[spec.name][index, columns])
        for spec in bundle.encoder.input_specs([side])
        for field, columns in spec.columns()
    }


def _origins(
    bundle: Bundle, name: str, group: RowGroup, context: RowGroup, recorder: _RecordingStore
) -> Iterator[dict[str, Any]]:
    """For each row of `group`, one feature's raw value and where it came from."""
    source = bundle.schema.sources[name]
    if name in group.plan.inline:
        origin = "default" if group.plan.inline[name] is None else "request"
        yield from ({"value": value, "source": origin} for value in group.inline_values(name))
    elif isinstance(source, FromMap):
        origin = "request" if source.map in context.plan.inline else "store"
        for key, value in zip(group.parsed_values(source.key), group.map_values(name, context), strict=True):
            yield {"value": value, "source": origin if key in context.parsed_values(source.map)[0] else "default"}
    elif isinstance(source, FromHistory):
        yield from ({"value": value, "source": "history"} for value in _history_values(name, group, context, recorder))
    elif isinstance(source, FromRecord):
        for key in group.parsed_values(source.key):
            values = recorder.records.get((source.entity, key), {})
            spelling = NameIndex(values).find(source.stored_name)
            yield (
                {"value": None, "source": "default"}
                if spelling is None
                else {"value": values[spelling], "source": "store"}
            )


def _history_values(name: str, group: RowGroup, context: RowGroup, recorder: _RecordingStore) -> list[Any]:
    """Each row's value of a history feature: a number or None, or the list as it is stored."""
    table = next(table for table, names in group.plan.history.items() if name in names)
    lookup = group.history[table]
    if name in lookup.encoder.number_features:
        return [None if math.isnan(value) else value for value in group.history_values(table, context)[name].tolist()]
    field = lookup.encoder.table.list_fields[lookup.encoder.layout.list_index(name)]
    return lookup.by_row([recorder.records[table, str(key)].get(field, []) for key in lookup.record_keys], [])


def _state(field: Field, ids: Any) -> str:
    """The state of one value, from its ids. A list is unseen if any member is."""
    return "missing" if field.is_missing(np.asarray(ids)) else "unseen" if np.isin(field.unseen, ids) else "known"


def _value_text(value: object) -> str:
    """A value as JSON, with a long vector cut short."""
    if isinstance(value, list) and len(value) > _SHOWN_FLOATS and any(type(item) is float for item in value):
        return f"{json.dumps(value[:_SHOWN_FLOATS])[:-1]}, ...] ({len(value):,} numbers)"
    return json.dumps(value, ensure_ascii=False)


def _scores_text(candidate: dict[str, Any]) -> str:
    return ", ".join(f"{name} {candidate[name]:.6g}" for name in SCORE_NAMES.values() if name in candidate)


def as_text(explanation: dict[str, Any]) -> str:
    """Format the result of `explain` for a terminal. The caller must have added `model` and `version` to it."""
    sections = {"context": explanation["context"]} | {
        f"candidates[{index}]: {_scores_text(candidate)}": candidate["features"]
        for index, candidate in enumerate(explanation["candidates"])
    }
    width = max(len(entry["feature"]) for entries in sections.values() for entry in entries)
    lines = [f"{explanation['model']} version {explanation['version']}"]
    for title, entries in sections.items():
        lines += ["", title]
        lines += [
            f"  {entry['feature']:{width}}  {entry['source']:7}  {entry['state']:7}  {_value_text(entry['value'])}"
            for entry in entries
        ]
    warnings = [
        f"{kind}: {json.dumps(explanation[kind])}"
        for kind in ("missing", "invalid", "incomplete", "ignored", "stale_history")
        if kind in explanation
    ]
    return "\n".join(lines + (["", *warnings] if warnings else []))
