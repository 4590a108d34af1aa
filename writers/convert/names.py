"""Column names for a source's fields."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from featcache.format.errors import brief
from featcache.writers.importers.interface import NAME, Format

KEY = "key"
INDEX = "index"


class ColumnNames:
    """Hands out names that a cache allows, and notes each field that does not get its usual one."""

    def __init__(self, format: Format, rename: Mapping[str, str | None], notes: list[str]) -> None:
        self._format = format
        self._notes = notes
        self._taken = set[str]()
        self.rename = dict(rename)

    def original(self, field: str) -> str:
        """The name that `rename` knows a field by."""
        usual = KEY if field == NAME else self._format.column_name(field)
        return field if field in self.rename else usual

    def usual(self, field: str) -> str:
        return self.rename.get(original := self.original(field)) or original

    def wish(self, field: str) -> str:
        usual = self.usual(field)
        return usual if _allowed(usual) else "".join(c if c.isprintable() else " " for c in usual).strip("_ ")

    def columns(self, fields: Iterable[str], padded: Iterable[str]) -> dict[str, str]:
        """Each field's column. A field whose own name is allowed keeps it before another can take it.

        `padded` are the tensors for which a batch holds `<name>_shape`.
        """
        wishes = {field: self.wish(field) for field in fields}
        times = Counter(wish.lower() for wish in wishes.values())
        shapes = {f"{wishes[field]}_shape".lower() for field in padded}
        self._taken |= shapes
        names = {}
        for field in sorted(wishes, key=lambda field: (wishes[field] != field, field != NAME)):
            usual = self.usual(field)
            wish = wishes[field]
            # `a.npy` and `a.txt` cannot both drop their suffix.
            whole = times[wish.lower()] > 1 and usual != field and _allowed(field)
            names[field] = self.unused(field.replace("/", ".") if whole else wish or "column")
            if names[field] != usual and not whole:
                reason = "another column has that name, and SQL ignores case"
                if not _allowed(usual):
                    reason = "a name is printable text that does not start with an underscore"
                elif wish.lower() in shapes:
                    reason = "batches use that name for a tensor's shapes"
                what = "The rows' names are in" if field == NAME else f"Column {brief(usual)} is called"
                self._notes.append(f"{what} {brief(names[field])}, since {reason}.")
        return {field: names[field] for field in wishes}

    def axis(self, column: str, axis: int) -> str:
        return self.unused(f"{column}_dim{axis}" if axis else f"{column}_len")

    def unused(self, name: str) -> str:
        free = name
        number = 1
        while free.lower() in self._taken:
            number += 1
            free = f"{name}_{number}"
        self._taken.add(free.lower())
        return free


def _allowed(name: str) -> bool:
    return bool(name) and name.isprintable() and not name.startswith("_")
