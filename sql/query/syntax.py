"""What DuckDB's parser says about a user's SQL: the columns it may read, and whether it can be repeated."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from featcache.format.errors import PlanError
from featcache.sql.engine import Engine

Node = dict[str, Any]
RANDOM = {"gen_random_uuid", "nextval", "currval", "random", "setseed", "uuid", "uuidv4", "uuidv7"}
RANDOM |= {"reservoir_quantile", "current_connection_id", "current_query_id", "current_transaction_id"}
CLOCK = {"now", "today", "get_current_time", "get_current_timestamp", "transaction_timestamp", "ago"}
CLOCK |= {"current_localtime", "current_localtimestamp"}
CLOCK_WORDS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
HIDDEN_SQL = {"query", "json_execute_serialized_sql"}
PLAIN_TABLE_FUNCTIONS = {"windows", "pack", "range", "generate_series", "unnest"}
"""The table functions that read only the columns that their arguments name."""


@dataclass(frozen=True, slots=True)
class Select:
    root: Node
    rowwise: bool
    """Whether it has no subquery and no window function, so that each row is judged by itself."""
    names: frozenset[str] | None
    """In lower case, every word that may name a column; None where the query may read them all."""

    def reads(self, column: str) -> bool:
        return self.names is None or column.lower() in self.names


def parse(engine: Engine, sql: str) -> Select:
    """Parse `sql`, which must be one SELECT that gives the same rows each time it runs."""
    tree = json.loads(
        engine.value("SELECT json_serialize_sql($1, skip_null := true, skip_empty := true)", [sql])
    )
    if tree["error"] and tree["error_type"] == "parser":
        engine.connection.extract_statements(sql)  # It raises the same error, and points to the place.
    if tree["error"] or len(tree.get("statements", [])) != 1:
        raise PlanError(
            "A plan is made from exactly one SELECT statement. Use WITH for steps before it, and give PIVOT "
            "its values with IN (...)."
        )
    nodes = list(_nodes(tree["statements"][0]))
    for node in nodes:
        _check_repeatable(node)
    rowwise = not any(node.get("class") in ("SUBQUERY", "WINDOW") for node in nodes)
    return Select(tree["statements"][0]["node"], rowwise, _names(nodes))


def _nodes(root: Node) -> Iterator[Node]:
    pending: list[Any] = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value


def _names(nodes: list[Node]) -> frozenset[str] | None:
    tables = {
        node.get(field, "").lower()
        for node in nodes
        if node.get("type") == "BASE_TABLE"
        for field in ("table_name", "alias")
    }
    # A table's own name, as a value, is a struct of all its columns. In `x.f()`, x is such a value too.
    values = [node["column_names"][-1] for node in nodes if "column_names" in node]
    values += [node["schema"] for node in nodes if "function_name" in node and "schema" in node]
    if any(map(_reads_unnamed_columns, nodes)) or tables.intersection(map(str.lower, values)):
        return None
    # Reading a needless column only costs time, so every text in the tree counts as a possible name.
    fields = (value for node in nodes for value in node.values())
    texts = (text for value in fields for text in (value if isinstance(value, list) else [value]))
    return frozenset(text.lower() for text in texts if isinstance(text, str))


def _reads_unnamed_columns(node: Node) -> bool:
    kind = node.get("type")
    if kind == "TABLE_FUNCTION":
        return node["function"].get("function_name", "").lower() not in PLAIN_TABLE_FUNCTIONS
    if kind == "BASE_TABLE":
        return "column_name_alias" in node or len(node["qualified_name"]["path"]) > 1
    return (
        kind in ("PIVOT", "SHOW_REF")
        or node.get("class") in ("STAR", "POSITIONAL_REFERENCE")
        or node.get("ref_type") == "NATURAL"
    )


def _check_repeatable(node: Node) -> None:
    function = node.get("function_name", "").lower()
    words = node.get("column_names", [])
    if function in RANDOM or "sample" in node:
        raise PlanError(
            f"{f'{function}()' if function in RANDOM else 'SAMPLE'} would give each rank and each run another "
            "plan. Use rand(seed, key), as in WHERE rand(0, id) < 0.1 or ORDER BY rand(0, id)."
        )
    since_today = function == "age" and len(node.get("arguments", [])) + ("schema" in node) == 1
    if function in CLOCK | CLOCK_WORDS or since_today or (len(words) == 1 and words[0].lower() in CLOCK_WORDS):
        raise PlanError(f"{function or words[0]} would give each run another plan. Pass the time in params=.")
    if function in HIDDEN_SQL:
        raise PlanError(f"{function}() runs SQL that a plan cannot check. Write it as a subquery.")
