"""Hide some of what a row says, so that the rows for `unseen` and `missing` are learned too."""

import numpy as np

from clickscore.encoding.encoder import Inputs
from clickscore.encoding.fields import PADDING, CategoryField, Field
from clickscore_training.fitting.stage import Stage


class Hiding:
    def __init__(self, stage: Stage, share: float) -> None:
        encoder = stage.encoder
        self._share, self._blocks, self._schema = share, encoder.blocks(), encoder.schema
        # A new ad is more like a little-shown ad than like the average impression's, so rare values hide more.
        self._unseen_chance = np.zeros(encoder.table_rows, np.float32)
        for field in encoder.fields.values():
            if isinstance(field, CategoryField):
                known = slice(field.first_known, field.end)
                rarity = np.where(stage.inherited[known], 0, 1 / (1 + stage.counts[known] / 20))
                self._unseen_chance[known] = np.minimum(share * (1 + 5 * rarity), 0.5)
        self._unseen = {block.name: np.array([f.unseen for f in block.fields], np.int32) for block in self._blocks}
        self._missing = {block.name: np.array([f.missing for f in block.fields], np.int32) for block in self._blocks}
        self._places = {
            field.name: (block.name, slice(None) if block.is_list else slice(column, column + 1))
            for block in self._blocks
            for column, field in enumerate(block.fields)
        }
        self._without_record = {
            entity: [
                (field, field.rows(field.feature.default)[0])
                for field in encoder.fields.values()
                if entity in self._entities_behind(field.name)
            ]
            for entity in self._schema.entities
        }
        self._keys = {name: encoder.fields.get(entity.key) for name, entity in self._schema.entities.items()}

    def _entities_behind(self, column: str) -> set[str]:
        """The entities whose records a column's value depends on."""
        feature, entity = self._schema.features.get(column), self._schema.entity_of(column)
        if feature and feature.source and feature.at:
            return self._entities_behind(feature.source) | self._entities_behind(feature.at)
        return {entity} | self._entities_behind(self._schema.entities[entity].key) if entity else set()

    def apply(self, inputs: Inputs, random: np.random.Generator) -> None:
        for block in self._blocks:
            ids = inputs[block.name]
            draws = random.random(ids.shape, np.float32)
            np.copyto(ids, self._unseen[block.name], where=draws < self._unseen_chance[ids])
            emptied = draws > 1 - self._share / 4
            if block.is_list:
                self._set(inputs, block.fields[0], np.flatnonzero(emptied[:, 0]), block.fields[0].missing)
            else:
                np.copyto(ids, self._missing[block.name], where=emptied)
        rows = len(inputs[self._blocks[0].name])
        for entity, fields in self._without_record.items():
            hidden = np.flatnonzero(random.random(rows) < self._share)
            for field, row in fields:
                self._set(inputs, field, hidden, row)
            if isinstance(key := self._keys[entity], CategoryField):  # most keys that the store lacks are new
                self._set(inputs, key, hidden[random.random(len(hidden)) < 0.75], key.unseen)

    def _set(self, inputs: Inputs, field: Field, rows: np.ndarray, to: int) -> None:
        block, columns = self._places[field.name]
        cells = inputs[block][:, columns]
        if cells.shape[1] > 1:
            cells[rows] = PADDING
        cells[rows, 0] = to
