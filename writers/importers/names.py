"""Column names for a source's fields."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from featcache.format.errors import brief
from featcache.writers.importers.source import NAME, Format

KEY = "key"
INDEX = "index"


class Names:
    """Hands out names that a cache allows, and notes each field that does not get its usual one."""

    def __init__(self, format: Format, notes: list[str]) -> None:
        self._format, self._notes, self._taken = format, notes, set[str]()

    def usual(self, field: str) -> str:
        return KEY if field == NAME else self._format.column_name(field)

    def wish(self, field: str) -> str:
        usual = self.usual(field)
        return usual if _allowed(usual) else "".join(c if c.isprintable() else " " for c in usual).strip("_ ")

    def columns(self, fields: Iterable[str]) -> dict[str, str]:
        """Each field's column. A field whose own name is allowed keeps it before another can take it."""
        wishes = {field: self.wish(field) for field in fields}
        times = Counter(wish.lower() for wish in wishes.values())
        names = {}
        for field in sorted(wishes, key=lambda field: (wishes[field] != field, field != NAME)):
            # `a.npy` and `a.txt` cannot both drop their suffix.
            whole = times[wishes[field].lower()] > 1 and self.usual(field) != field and _allowed(field)
            names[field] = self.unused(field.replace("/", ".") if whole else wishes[field] or "column")
            if names[field] != self.usual(field) and not whole:
                self._notes.append(
                    f"Column {brief(self.usual(field) if field != NAME else field)} is called "
                    f"{brief(names[field])}: names are printable, do not start with an underscore and differ "
                    "in more than case."
                )
        return {field: names[field] for field in wishes}

    def axis(self, column: str, axis: int) -> str:
        return self.unused(f"{column}_dim{axis}" if axis else f"{column}_len")

    def unused(self, name: str) -> str:
        free, number = name, 1
        while free.lower() in self._taken:
            number += 1
            free = f"{name}_{number}"
        self._taken.add(free.lower())
        return free


def _allowed(name: str) -> bool:
    return bool(name) and name.isprintable() and not name.startswith("_")
