"""Where a column's value comes from, unless the request or the log has the column itself, which always wins.

`Schema.sources` resolves each column once. Joining a log, serving a request and `explain` all follow that answer.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class FromRequest:
    """A value that only the caller, or the log, can give."""

    @property
    def needs(self) -> tuple[str, ...]:
        """The columns that the value is derived from."""
        return ()


@dataclass(frozen=True)
class FromRecord:
    """A field of an entity's record, in its table or in the feature store."""

    entity: str
    key: str  # the column whose value picks the record
    stored_name: str  # the field's name there: the column's, without the entity

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.key,)


@dataclass(frozen=True)
class FromMap:
    """A user x ad feature: one entry of a map in the context, picked by a column of the candidate."""

    map: str
    key: str
    default: bool | int | float | str | None  # for a key that the map lacks

    @property
    def needs(self) -> tuple[str, ...]:
        return self.map, self.key


@dataclass(frozen=True)
class FromHistory:
    """A count or a list of the log's earlier rows that have the same values in the columns `by`."""

    by: tuple[str, ...]

    @property
    def needs(self) -> tuple[str, ...]:
        return self.by


Source = FromRequest | FromRecord | FromMap | FromHistory
