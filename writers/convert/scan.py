"""The first pass over a source, which finds its columns and keys."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from featcache.format.errors import SchemaError, brief, choices, some
from featcache.format.manifests.header import CacheHeader
from featcache.format.manifests.imported import SOURCE_FILE
from featcache.format.memory.rows import Flags, Ints
from featcache.format.schema import Schema, declare
from featcache.format.tensor import Tensor
from featcache.writers.convert.column_types import ColumnType
from featcache.writers.convert.detect import refuse_folded_rows
from featcache.writers.convert.options import ImportOptions, encoded
from featcache.writers.convert.source_files import SourceFiles
from featcache.writers.convert.survey import ColumnSurvey


@dataclass(frozen=True, slots=True)
class SourceScan:
    source: SourceFiles
    source_key: tuple[str, ...]
    """The key, as the files call it."""
    schema: Schema
    fields: dict[str, ColumnType]
    """By column. A column that is not here numbers the rows, or is null."""
    kinds: dict[str, pa.DataType | Tensor]
    """By column, the type that its values have in the source."""
    index: dict[str, pa.Array]
    """The fields that an index gives, with a value for each row."""
    starts: Ints
    """How many rows lie before each file, and then how many there are."""
    numbers: list[range]
    """For each file, the numbers that its rows take if they are numbered."""
    keys: pa.Table
    """In the order of the source."""
    names_files: bool
    """Whether the import adds the column `source_file`."""
    metadata: dict[str, Any]
    notes: list[str]
    """Warnings about how the cache will differ from the source."""

    def rows_of(self, files: Sequence[bool]) -> Flags:
        return np.repeat(np.array(files, bool), np.diff(self.starts))


def scan_source(
    source: SourceFiles,
    index: pa.Table | None,
    options: ImportOptions,
    header: CacheHeader | None,
    taken: Mapping[str, range],
    begin: Callable[[int], None],
) -> SourceScan:
    """Check every file, keeping only the keys in memory. `begin` gets each file's number in turn.

    `header` is the cache's, if it exists, and `taken` has the numbers that the rows of its files were given.
    """
    declared = header.schema.columns if header else options.columns
    asked = SOURCE_FILE in (*declared, *options.key, *options.partition_by, *options.rename)
    naming = not source.file_is_row and (asked or (len(source.files) > 1 and not header))
    survey = ColumnSurvey(source.naming_files() if naming else source, options, header)
    survey.read_files(begin)
    if not survey.rows and not header:
        raise SchemaError(f"There are no rows in {some([f.name for f in source.files])}. Check the source.")
    if options.format is None and not header:
        refuse_folded_rows(source, survey.seen, survey.rows, options.key)
    numbers = _numbers(survey, taken)
    side = {} if index is None else survey.read_index(index)
    survey.name_the_array(declared)
    fields, kinds = survey.columns()
    keys = (
        survey.keys(fields, declared, numbers)
        if survey.rows or not header
        else header.schema.key_fields.empty_table()
    )
    columns = {name: keys[name].type for name in keys.column_names if name not in kinds} | kinds
    names_files = naming and SOURCE_FILE in columns and SOURCE_FILE not in survey.request.own_labels
    if names_files and not asked and columns.keys() - {SOURCE_FILE} <= declared.keys():
        # A build will open the cache with exactly the declared columns, so none is added.
        names_files = False
        del columns[SOURCE_FILE]
    notes = survey.all_notes(fields)
    if header:
        schema = _stored_schema(header, columns, keys)
    else:
        columns = encoded(_as_declared(columns, declared), options.tensor_encoding, notes)
        schema = declare(columns, keys.column_names, options.partition_by)
    request = survey.request
    return SourceScan(
        source=survey.source,
        source_key=request.key,
        schema=schema,
        fields=fields,
        kinds=kinds,
        index=side,
        starts=survey.starts,
        numbers=numbers,
        # Taking rows from a column in several chunks joins the chunks each time.
        keys=keys.combine_chunks(),
        names_files=names_files,
        metadata=request.metadata,
        notes=notes,
    )


def _numbers(survey: ColumnSurvey, taken: Mapping[str, range]) -> list[range]:
    """A file keeps the numbers that it had. New files get theirs after all others."""
    free = max((numbers.stop for numbers in taken.values()), default=0)
    found = []
    for file, span in zip(survey.source.files, survey.spans(), strict=True):
        found.append(range(first := taken[file.name].start if file.name in taken else free, first + span))
        free = max(free, found[-1].stop)
    return found


def _as_declared(columns: dict[str, Any], declared: Mapping[str, Any]) -> dict[str, Any]:
    """`columns` with the declared types. A declared name that the source lacks is refused as a likely typo."""
    for name, kind in declared.items():
        if name not in columns and not (isinstance(kind, Tensor) and kind.nullable):
            raise SchemaError(
                f"columns declares {brief(name)}, which the source lacks. {choices(name, columns)} To give one of "
                "those that name, use rename=."
            )
    return {**columns, **declared}


def _stored_schema(header: CacheHeader, columns: dict[str, Any], keys: pa.Table) -> Schema:
    if tuple(keys.column_names) != header.schema.key:
        raise SchemaError(
            f"{header.url} has the key {list(header.schema.key)}, but these files have {keys.column_names}. "
            "Give key=, or import into a new folder."
        )
    if unknown := [name for name in columns if name not in header.schema.columns]:
        raise SchemaError(
            f"The source has columns that {header.url} lacks ({some(unknown)}), and a cache's columns are fixed. "
            "Give the rename= that the first import had, leave them out with rename={name: None}, or import into a "
            "new folder."
        )
    return header.schema
