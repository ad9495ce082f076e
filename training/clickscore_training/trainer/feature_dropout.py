"""Hide some of what a row says, so that the rows for `unseen` and `missing` are learned too."""

import math

import numpy as np

from clickscore.encoding.encoder import Inputs, concat_batches
from clickscore.encoding.fields import Field
from clickscore.encoding.ragged import PADDING, IdArray
from clickscore.values.chunks import Indices
from clickscore_training.data.train_set import TrainSet

Changes = list[tuple[Field, int]]  # fields, and the table row that each is set to

_RARE_COUNT, _RARE_BOOST = 20, 5


class FeatureDropout:
    def __init__(self, stage: TrainSet, share: float) -> None:
        encoder = stage.encoder
        self._share, self._blocks, self._schema = share, encoder.input_specs(), encoder.schema
        # A new ad is more like a little-shown ad than like the average impression's, so rare values hide more.
        self._chance = np.zeros(encoder.num_embeddings, np.float32)
        for field in encoder.vocabularies.values():
            known = slice(field.first_known, field.end)
            rarity = np.where(stage.inherited[known], 0, 1 / (1 + stage.counts[known] / _RARE_COUNT))
            self._chance[known] = np.minimum(share * (1 + _RARE_BOOST * rarity), 0.5)
        self._places = {field.name: (spec.name, columns) for spec in self._blocks for field, columns in spec.columns()}
        fields = [encoder.fields[name] for name in self._places]
        keys = {entity.key for entity in self._schema.entities.values()} | {encoder.most_varied("candidate")}
        self._keys = {field.name: field for field in fields if field.name in keys and field.feature.type == "category"}
        self._unseen = {each.name: np.array([f.unseen for f in each.fields], np.int32) for each in self._blocks}
        self._missing = {each.name: np.array([f.missing for f in each.fields], np.int32) for each in self._blocks}
        self._hides = {each.name: np.array([f.name not in self._keys for f in each.fields]) for each in self._blocks}
        self._absences: list[Changes] = []
        for entities in self._absent_together():
            blanks = [
                (f, f.encode(f.feature.default)[0]) for f in fields if entities & self._schema.entities_behind(f.name)
            ]
            key = self._keys.get(self._schema.entities[min(entities)].key)
            self._absences += [blanks, [*blanks, (key, key.unseen)] if key else blanks]

    def _absent_together(self) -> list[frozenset[str]]:
        """Each entity alone, and all that share a key."""
        entities = self._schema.entities
        sharing = [frozenset(name for name in entities if entities[name].key == each.key) for each in entities.values()]
        return list(dict.fromkeys([*(frozenset([name]) for name in entities), *sharing]))

    def apply(self, inputs: Inputs, random: np.random.Generator) -> tuple[Inputs, Indices]:
        """Hide single values in place. Then append copies of some rows, with a new key or without a record.

        Returns the longer batch and each copy's original. A copy is taught its original's score, not its
        label: at a low click rate a few labels are far too noisy to set the price of every new ad.
        """
        self._hide_values(inputs, random)
        count = len(inputs[self._blocks[0].name])
        variants = [(self._share / 2, changes) for changes in self._absences] + [
            (self._chance[self._cells(inputs, key)[:, 0]], [(key, key.unseen)]) for key in self._keys.values()
        ]
        chosen = [(np.flatnonzero(random.random(count) < chance), changes) for chance, changes in variants]
        # oneDNN compiles a kernel for each shape that it meets, so unchanged copies round the batch's size up.
        spare = -(count + sum(len(rows) for rows, _ in chosen)) % (1 << max(0, round(math.log2(count)) - 5))
        originals = np.concatenate([*(rows for rows, _ in chosen), np.arange(spare)])
        copies, start = {name: ids[originals] for name, ids in inputs.items()}, 0
        for rows, changes in chosen:
            for field, row in changes:
                self._set(copies, field, slice(start, start + len(rows)), row)
            start += len(rows)
        return concat_batches([inputs, copies]), originals

    def _hide_values(self, inputs: Inputs, random: np.random.Generator) -> None:
        for block in self._blocks:
            ids = inputs[block.name]
            places = np.flatnonzero(ids != PADDING) if block.is_list else None
            values = ids if places is None else ids.take(places)
            draws = random.random(values.shape, np.float32)
            np.copyto(values, self._unseen[block.name], where=(draws < self._chance[values]) & self._hides[block.name])
            emptied = draws > 1 - self._share / 4
            if places is None:
                np.copyto(ids, self._missing[block.name], where=emptied)
            else:
                ids.put(places, values)
                rows, members = np.divmod(places[emptied], ids.shape[1])
                self._set(inputs, block.fields[0], rows[members == 0], block.fields[0].missing)

    def _cells(self, inputs: Inputs, field: Field) -> IdArray:
        block, columns = self._places[field.name]
        return inputs[block][:, columns]

    def _set(self, inputs: Inputs, field: Field, rows: Indices | slice, to: int) -> None:
        cells = self._cells(inputs, field)
        if cells.shape[1] > 1:
            cells[rows] = PADDING
        cells[rows, 0] = to
