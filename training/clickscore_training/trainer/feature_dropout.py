"""Feature dropout: replace some ids in training, so that the embeddings of `unseen` and `missing` are learned too."""

import math
from collections.abc import Iterator

import numpy as np

from clickscore.encoding.encoder import Inputs, concat_batches
from clickscore.encoding.fields import Field
from clickscore.encoding.ragged import PADDING, IdArray
from clickscore.values.chunks import Indices
from clickscore_training.data.train_set import TrainSet

Overrides = list[tuple[Field, int]]  # fields, and the id that each is set to

# The count at which a value gets half of the boost below. More extends the boost to commoner values.
_RARE_COUNT = 20
# The rarest values drop at up to 1 + this times the rate. More fits `unseen` to them; less lets them learn more.
_RARE_BOOST = 5
_MAX_UNSEEN_RATE = 0.5  # a higher cap trains `unseen` more, and leaves a rare value fewer rows to learn from
# Shares of the rate. More trains the embeddings of `missing` and of defaults better; less disturbs fewer rows.
_MISSING_SHARE = 0.25  # for a single value
_ABSENT_RECORD_SHARE = 0.5  # for each kind of copy that lacks a record
# A batch's size is rounded up to about 1 / 2**this of itself. More adds fewer rows; less compiles fewer kernels.
_BATCH_SIZE_BITS = 5


class FeatureDropout:
    """Makes training batches look like serving traffic, which has new values and absent records.

    `rate` is `training.hide`. A known value becomes `unseen` at that rate, or more if it is rare, and any value becomes
    `missing` at a share of it. Keys become `unseen` only in copies of rows; see `apply`.
    """

    def __init__(self, train_set: TrainSet, rate: float) -> None:
        encoder = train_set.encoder
        self._rate = rate
        self._specs = encoder.input_specs()
        self._vector_specs = encoder.vector_specs()
        self._schema = encoder.schema
        # A new ad is more like a little-shown ad than like the average impression's, so rare values drop more.
        self._unseen_rate = np.zeros(encoder.num_embeddings, np.float32)
        for field in encoder.vocabularies.values():
            known = slice(field.first_known, field.end)
            rarity = np.where(train_set.is_inherited[known], 0, 1 / (1 + train_set.id_counts[known] / _RARE_COUNT))
            self._unseen_rate[known] = np.minimum(rate * (1 + _RARE_BOOST * rarity), _MAX_UNSEEN_RATE)
        # By field: its input's name, and its columns there.
        self._locations = {
            field.name: (spec.name, columns) for spec in self._specs for field, columns in spec.columns()
        }
        fields = [encoder.fields[name] for name in self._locations]
        keys = {entity.key for entity in self._schema.entities.values()} | {encoder.largest_category("candidate")}
        self._key_fields = {
            field.name: field for field in fields if field.name in keys and field.feature.type == "category"
        }
        # By input: an entry for each of its fields.
        self._unseen, self._missing, self._is_droppable = {}, {}, {}
        for spec in self._specs:
            self._unseen[spec.name] = np.array([field.unseen for field in spec.fields], np.int32)
            self._missing[spec.name] = np.array([field.missing for field in spec.fields], np.int32)
            self._is_droppable[spec.name] = np.array([field.name not in self._key_fields for field in spec.fields])
        self._absent_records = list(self._absent_record_overrides(fields))

    def _absent_record_overrides(self, fields: list[Field]) -> Iterator[Overrides]:
        """Yields two ways for each group of entities to lack their records: under a known key, and under a new one."""
        for entities in self._entity_groups():
            defaults = [
                (field, field.encode(field.feature.default)[0])
                for field in fields
                if entities & self._schema.entities_behind(field.name)
            ]
            key = self._key_fields.get(self._schema.entities[min(entities)].key)
            yield defaults
            yield [*defaults, (key, key.unseen)] if key else defaults

    def _entity_groups(self) -> list[frozenset[str]]:
        """Returns the sets of entities whose records may be absent at once: each alone, and all that share a key."""
        entities = self._schema.entities
        by_key = [
            frozenset(name for name in entities if entities[name].key == entity.key) for entity in entities.values()
        ]
        return list(dict.fromkeys([*(frozenset([name]) for name in entities), *by_key]))

    def apply(self, inputs: Inputs, random: np.random.Generator) -> tuple[Inputs, Indices]:
        """Drops single values in place, then appends copies of some rows that have a new key or lack a record.

        Returns the longer batch, and the index of each copy's original. A copy's target is its original's score, not
        its label: at a low click rate a few labels are far too noisy to set the score of every new ad.
        """
        self._drop_values(inputs, random)
        num_rows = len(inputs[self._specs[0].name])
        # Each kind of copy: a row's probability of being copied, and what the copy overrides.
        variants = [(self._rate * _ABSENT_RECORD_SHARE, overrides) for overrides in self._absent_records] + [
            (self._unseen_rate[self._field_ids(inputs, key)[:, 0]], [(key, key.unseen)])
            for key in self._key_fields.values()
        ]
        chosen = [
            (np.flatnonzero(random.random(num_rows) < probability), overrides) for probability, overrides in variants
        ]
        # oneDNN compiles a kernel for each shape that it meets, so unchanged copies round the batch's size up.
        multiple = 1 << max(0, round(math.log2(num_rows)) - _BATCH_SIZE_BITS)
        num_padding = -(num_rows + sum(len(indices) for indices, _ in chosen)) % multiple
        originals = np.concatenate([*(indices for indices, _ in chosen), np.arange(num_padding)])
        copies = {name: ids[originals] for name, ids in inputs.items()}
        start = 0
        for indices, overrides in chosen:
            for field, new_id in overrides:
                self._set_id(copies, field, slice(start, start + len(indices)), new_id)
            start += len(indices)
        batch = concat_batches([inputs, copies])
        for spec, vector in self._vector_specs:  # a vector whose id became `missing` loses its floats too
            batch[spec.name][vector.is_missing(self._field_ids(batch, vector))] = 0
        return batch, originals

    def _drop_values(self, inputs: Inputs, random: np.random.Generator) -> None:
        """Sets random ids to `unseen` or `missing`, in place. A list goes missing whole, by its first member's draw."""
        for spec in self._specs:
            ids = inputs[spec.name]
            indices = np.flatnonzero(ids != PADDING) if spec.is_list else None
            values = ids if indices is None else ids.take(indices)
            draws = random.random(values.shape, np.float32)
            is_unseen = (draws < self._unseen_rate[values]) & self._is_droppable[spec.name]
            np.copyto(values, self._unseen[spec.name], where=is_unseen)
            is_missing = draws > 1 - self._rate * _MISSING_SHARE
            if indices is None:
                np.copyto(ids, self._missing[spec.name], where=is_missing)
            else:
                ids.put(indices, values)
                rows, members = np.divmod(indices[is_missing], ids.shape[1])
                self._set_id(inputs, spec.fields[0], rows[members == 0], spec.fields[0].missing)

    def _field_ids(self, inputs: Inputs, field: Field) -> IdArray:
        """Returns a view of one field's ids, (B, columns)."""
        input_name, columns = self._locations[field.name]
        return inputs[input_name][:, columns]

    def _set_id(self, inputs: Inputs, field: Field, indices: Indices | slice, new_id: int) -> None:
        """Gives a field one id in these rows, and pads its other columns."""
        field_ids = self._field_ids(inputs, field)
        if field_ids.shape[1] > 1:
            field_ids[indices] = PADDING
        field_ids[indices, 0] = new_id
