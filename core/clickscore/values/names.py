"""Column names match exactly, else trimmed and case-folded."""

from collections.abc import Iterable

from clickscore.errors import InputError, quoted


def folded(name: str) -> str:
    return name.strip().casefold()


class NameIndex:
    """A set of names that can be searched by a near spelling."""

    def __init__(self, names: Iterable[str]) -> None:
        self.all = list(names)
        self.folded: dict[str, list[str]] = {}
        for name in self.all:
            self.folded.setdefault(folded(name), []).append(name)

    def find(self, wanted: str) -> str | None:
        alike = self.folded.get(folded(wanted), [])
        matches = [name for name in alike if name == wanted] or alike
        if len(matches) > 1:
            raise InputError(f"{quoted(wanted)} could be {' or '.join(map(quoted, matches[:3]))}; rename one")
        return matches[0] if matches else None
