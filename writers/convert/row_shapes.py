"""Signs that a source was cut into rows in the wrong way, which shows as too many columns or too few rows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping

from featcache.format.errors import count, some
from featcache.writers.convert.column_types import ColumnType
from featcache.writers.importers.interface import NAME

MANY_COLUMNS = 8
_OTHER_READINGS = {
    "webdataset": " A sample's name ends at the first dot, so files with more dots in their names become one sample. "
    "If they are separate samples, replace those dots and make the archive again.",
    "tensors": ' If each entry of a file is a row of its own, give format="dict".',
    "hdf5": ' If each dataset is a row of its own, give format="dict"; if it is a column, format="columns".',
}


def other_readings(format: str) -> str:
    """A sentence to add to a message, where the files could have been meant in another way."""
    return _OTHER_READINGS.get(format, "")


def folded_rows(format: str, fields: Mapping[str, ColumnType], rows: int) -> list[str]:
    """A note, if some columns look like rows: each occurs once only, or they are numbered like photos."""
    suspects = [name for name, field in fields.items() if field.present == 1 and name != NAME]
    if format == "webdataset":
        members = {name.partition("/")[0] for name in suspects}
        numbered = {name.partition("/")[0] for name in fields if re.match(r"\d[^/]*\.", name)}
        dotted = sorted(member for member in members | numbered if "." in member)
        suffixes = Counter(member.rpartition(".")[2] for member in dotted)
        suspects = [member for member in dotted if suffixes[member.rpartition(".")[2]] > 1]
    elif format == "tensors" or rows == 1:
        # The columns of one row seldom have one dtype and rank. The entries of a dict of features always do.
        alike = len({fields[name].arrays for name in suspects if fields[name].arrays}) == 1
        suspects = (
            suspects if alike and len(suspects) > 1 and (rows == 1 or len(suspects) >= MANY_COLUMNS) else []
        )
    elif len(suspects) < max(2, len(fields) - 1):
        suspects = []
    if not suspects or format not in _OTHER_READINGS:
        return []
    return [
        f"The source gives {count(rows, 'row')} with columns like {some(suspects)}.{other_readings(format)}"
    ]
