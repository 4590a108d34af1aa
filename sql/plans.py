"""Running a plan's query so that the same rows always give the same result, and checking its rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from featcache.format.errors import SHOWN, PlanError, brief, count
from featcache.sql.engine import Engine, quoted
from featcache.sql.references import Resolved, Wanted, resolve
from featcache.sql.results import Result, collected
from featcache.sql.scope import Scope, Stored
from featcache.sql.syntax import parse

SHOWN_COLUMNS = 12


class Compiler:
    """Ties, lists, window functions and float sums all vary with threads and with the order of the input.

    So the query runs on one thread, and sees each snapshot in key order.
    """

    def __init__(
        self, engine: Engine, sql: str, rules: Sequence[str], params: Mapping[str, Any] | None
    ) -> None:
        self._engine, self._sql, self._rules = engine, sql, rules
        self._text = "\n".join([sql, *rules])
        self._scope = Scope(engine, self._text, params)
        self._snapshots: dict[str, tuple[Stored, str]] = {}

    def run(self, tables: Mapping[str, Stored | pa.Table], fetched: Mapping[str, Sequence[str]]) -> Result:
        """`fetched` names the tensors that will be fetched from each snapshot."""
        with self._scope.explaining():
            selects = [
                parse(self._engine, sql) for sql in (self._sql, *(f"SELECT (\n{r}\n)" for r in self._rules))
            ]
            everything = any(select.names is None for select in selects)
            words = {word for select in selects for word in select.names or ()}
            for number, (name, table) in enumerate(tables.items()):
                if isinstance(table, Stored):
                    self._load(name, number, table, None if everything else words, fetched.get(name, ()))
                else:
                    self._scope.add(name, table)
            threads = self._engine.value("SELECT current_setting('threads')")
            self._engine.run("SET threads = 1")
            result = collected(self._scope.reader(self._sql))
            self._engine.run("SET threads = $1", [threads])
            self._scope.describe("the plan, for require", result.rows.schema.names)
            with self._engine.seeing("_plan", result.rows.table):
                for rule in self._rules:
                    self._require(rule, result)
        return result

    def resolve(self, wanted: Wanted, result: Result) -> Resolved:
        return resolve(self._engine, wanted, result.rows, *self._snapshots[wanted.table])

    def _load(
        self, name: str, number: int, stored: Stored, words: set[str] | None, fetched: Sequence[str]
    ) -> None:
        schema, visible = stored.home.schema, stored.visible(self._text)
        self._scope.describe(name, visible, schema.tensors)
        names = [
            column for column in visible if words is None or column.lower() in words or column in schema.key
        ]
        axes = [
            axis for column in fetched for axis in schema.tensors[column].shape[:1] if isinstance(axis, str)
        ]
        fields, loaded = stored.needed([*names, *fetched, *axes]), f"_stored_{number}"
        self._engine.load(loaded, fields, stored.scan(fields))
        self._snapshots[name] = stored, loaded
        columns, key = stored.selecting(names, number), ", ".join(map(quoted, schema.key))
        self._engine.run(f"CREATE TEMP TABLE {quoted(name)} AS SELECT {columns} FROM {loaded} ORDER BY {key}")

    def _require(self, rule: str, result: Result) -> None:
        broken = f"FROM (SELECT *, (\n{rule}\n) AS _holds FROM _plan) WHERE _holds IS NOT TRUE"
        total = self._scope.reader(f"SELECT count(*) {broken}").read_all()[0][0].as_py()
        if not total:
            return
        rows = self._scope.reader(f"SELECT * {broken} LIMIT {SHOWN}").read_all()
        named = sorted(result.scalars.names, key=lambda column: column.lower() not in rule.lower())
        shown = [column for column in result.scalars.names if column in named[:SHOWN_COLUMNS]]
        lines = [
            ", ".join(f"{n}={brief(v, 40)}" for n, v in row.items()) for row in rows.select(shown).to_pylist()
        ]
        raise PlanError(
            f"The rule {brief(rule, 200)} is false or NULL for {total:,} of {count(len(result.rows), 'example')}:\n  "
            + "\n  ".join(lines + ["..."] * (total > len(lines)))
            + "\nCorrect the data, or leave these examples out in the query."
        )
