"""Match column names: exactly if possible, and otherwise trimmed and case-folded."""

from collections.abc import Iterable

from clickscore.errors import InputError, quote


def fold_name(name: str) -> str:
    """Trim and case-fold a name."""
    return name.strip().casefold()


class NameIndex:
    """A set of names that can be searched without regard to case and surrounding spaces."""

    def __init__(self, names: Iterable[str]) -> None:
        self.all = list(names)
        self.folded: dict[str, list[str]] = {}  # the spellings of each folded name
        for name in self.all:
            self.folded.setdefault(fold_name(name), []).append(name)

    def find(self, query: str) -> str | None:
        """Return the stored spelling of a name, or None. Raises InputError if several match equally well."""
        candidates = self.folded.get(fold_name(query), [])
        matches = [name for name in candidates if name == query] or candidates
        if len(matches) > 1:
            raise InputError(f"{quote(query)} could be {' or '.join(map(quote, matches[:3]))}; rename one")
        return matches[0] if matches else None
