"""What is worked out ahead of a request's values: where each feature goes, and where it comes from.

The layout is fixed for a version. A plan depends on the names in a context or a candidate, which say which columns are
inline and what is left to look up. Callers send the same names again and again, so plans are cached.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from clickscore.encoding.encoder import SERVED_SIDES, Encoder
from clickscore.errors import InputError, StoreDown, did_you_mean
from clickscore.history.layout import HistoryLayout
from clickscore.history_schema import REFRESH_COMMAND
from clickscore.schema import Side
from clickscore.sources import FromHistory, FromMap, FromRecord
from clickscore.values.names import NameIndex
from clickscore_service.features.history_records import HistoryRecordEncoder
from clickscore_service.features.record_encoder import RecordEncoder, ValueEncoders

# Callers choose the names, so the cache of plans is bounded. Higher limits replan less often, and hold more memory.
_MAX_CACHED_PLANS = 256  # a full cache is emptied
_MAX_CACHED_NAME_BYTES = 16_384  # a plan whose names take more is not cached
_STR_OVERHEAD_BYTES = 50  # roughly what a Python string takes beside its characters

_MAX_NAMES_TO_SUGGEST_FROM = 200  # more finds a misspelling in a larger object, and takes longer to refuse it


class InputLayout:
    """One version's encoders of values and records, and where their ids go in the model's inputs.

    Each side has one input, named after it, with a column for each single-valued feature. Each list or timestamp
    feature is an input of its own, and so are a vector's floats.
    """

    def __init__(self, encoder: Encoder) -> None:
        self.schema, self.value_encoders = encoder.schema, ValueEncoders(encoder)
        self.record_encoders = {
            entity: RecordEncoder(self.schema, entity, self.value_encoders) for entity in self.schema.entities
        }
        self.fields = encoder.fields
        self.history = HistoryLayout(self.schema) if self.schema.history else None
        self.history_encoders = {
            table.name: HistoryRecordEncoder(self.history, table, self.value_encoders.features)
            for table in (self.history.tables if self.history else ())
            if self.history
        }
        specs = encoder.input_specs()
        self.num_fields = {spec.side: len(spec.fields) for spec in specs if not spec.is_list}
        self.list_inputs = {spec.fields[0].name: spec.name for spec in specs if spec.is_list}  # feature -> input
        self.list_inputs |= {vector.name: spec.name for spec, vector in encoder.vector_specs()}  # packed like lists
        self.vectors = {side: encoder.vector_specs([side]) for side in SERVED_SIDES}
        self.entities_with_candidate_lists = {
            entity
            for entity, record_encoder in self.record_encoders.items()
            if record_encoder.list_features and self.schema.entity_sides[entity] == "candidate"
        }
        # Columns in a side's input: of each single-valued feature, and of the packed row in each entity's records.
        self.feature_columns = {
            field.name: column for spec in specs if not spec.is_list for column, field in enumerate(spec.fields)
        }
        self.record_columns = {
            entity: _as_index([self.feature_columns[name] for name in record_encoder.single_features])
            for entity, record_encoder in self.record_encoders.items()
        }


def _as_index(columns: list[int]) -> Any:
    """A NumPy index for `columns`: a slice if they are consecutive, since copying into one is several times faster."""
    first = columns[0] if columns else 0
    is_consecutive = columns == list(range(first, first + len(columns)))
    return slice(first, first + len(columns)) if is_consecutive else np.array(columns)


@dataclass
class FeaturePlan:
    """Where each column comes from, for rows sent with the same names. Requests share it, so do not change it."""

    side: Side
    inline: dict[str, str | None] = field(default_factory=dict)  # column -> its name as sent; None if it was left out
    entities: dict[str, None] = field(default_factory=dict)  # those to look up, as an ordered set
    from_maps: dict[str, FromMap] = field(default_factory=dict)  # the features to take from the context's maps
    history: dict[str, list[str]] = field(default_factory=dict)  # by history table, the features to take from it
    context_needs: frozenset[str] = frozenset()  # for candidates, the context's maps and history keys that they need
    ignored: list[str] = field(default_factory=list)  # the names that the model does not use on this side
    to_encode: list[str] = field(default_factory=list)  # the inline features, but for keys that their records encode
    sole_entity: str | None = None  # the entity, if any, whose packed rows are the side's only input as they stand


class FeaturePlanner:
    """Makes and caches one version's plans.

    `bare_keys` are the columns that a candidate must give: the entities' keys, or if there are none, the required
    columns. If there is exactly one, a candidate may be sent as its bare value instead of as an object.
    """

    def __init__(self, layout: InputLayout, store_has: Callable[[str], bool]) -> None:
        schema = layout.schema
        self._layout, self._schema, self._store_has = layout, schema, store_has
        self._cache: dict[object, FeaturePlan] = {}
        supplied = schema.request_columns(["candidate"])
        keys = [name for name in supplied if name in {entity.key for entity in schema.entities.values()}]
        self.bare_keys = tuple(keys or [name for name in supplied if not schema.is_optional(name)])

    def plan(self, side: Side, names: tuple[str, ...], needed: frozenset[str] = frozenset()) -> FeaturePlan:
        """The plan for rows with these `names`. Raises InputError if a required column has no source.

        `needed` are, for a context, its candidates' `context_needs`.
        """
        plan = self._cache.get((side, names, needed))
        if plan is None:
            plan = self._make_plan(side, names, needed)
            if len(self._cache) == _MAX_CACHED_PLANS:
                self._cache.clear()
            if sum(map(len, names)) + _STR_OVERHEAD_BYTES * len(names) < _MAX_CACHED_NAME_BYTES:
                self._cache[side, names, needed] = plan
        return plan

    def _make_plan(self, side: Side, names: tuple[str, ...], needed: frozenset[str]) -> FeaturePlan:
        plan, sent = FeaturePlan(side), NameIndex(names)
        for column in [*self._schema.on(side), *sorted(needed)]:
            self._add_column(plan, column, sent)
        known = {sent.find(column) for column, column_side in self._schema.column_sides.items() if column_side == side}
        plan.ignored = [name for name in names if name not in known]
        encoders = {entity: self._layout.record_encoders[entity] for entity in plan.entities}
        encoded_keys = {encoder.key_feature for encoder in encoders.values()}
        plan.to_encode = [name for name in plan.inline if name in self._schema.features and name not in encoded_keys]
        if not (plan.to_encode or plan.from_maps or plan.history):
            features = list(self._schema.on(side))
            plan.sole_entity = next(
                (entity for entity, encoder in encoders.items() if encoder.single_features == features), None
            )
        return plan

    def _add_column(self, plan: FeaturePlan, column: str, sent: NameIndex) -> None:
        """Add a column to `plan`, and the key that it needs. A value that was sent wins over any other source."""
        source = self._schema.sources[column]
        if (spelling := sent.find(column)) is not None:
            plan.inline[column] = spelling
        elif isinstance(source, FromMap):
            self._add_column(plan, source.key, sent)
            plan.from_maps[column] = source
            plan.context_needs |= {source.map}
        elif isinstance(source, FromHistory):
            self._add_history(plan, column, source, sent)
        elif isinstance(source, FromRecord) and self._store_has(source.entity):
            self._add_column(plan, source.key, sent)
            plan.entities[source.entity] = None
        elif self._schema.is_optional(column):
            plan.inline[column] = None
        else:
            unknown = [name for name in sent.all[:_MAX_NAMES_TO_SUGGEST_FROM] if name not in self._schema.column_sides]
            hint = did_you_mean(column, unknown).replace("did you mean", "is it misspelt as")
            entity = source.entity if isinstance(source, FromRecord) else None
            remedy = f"; or start the server with --redis or --table {entity}=FILE" if entity else ""
            raise InputError(f"lacks '{column}'{hint}; send a value, or null if it is unknown{remedy}")

    def _add_history(self, plan: FeaturePlan, name: str, source: FromHistory, sent: NameIndex) -> None:
        assert self._layout.history
        table = self._layout.history.table_of[name].name
        if not self._store_has(table):
            raise StoreDown(
                f"'{name}' needs history, which this server lacks; run `{REFRESH_COMMAND} --out FOLDER`, "
                "and start the server with --history FOLDER; or use --redis for both"
            )
        plan.history.setdefault(table, []).append(name)
        for column in source.by:
            if self._schema.column_sides[column] == plan.side:
                self._add_column(plan, column, sent)
            else:
                plan.context_needs |= {column}
