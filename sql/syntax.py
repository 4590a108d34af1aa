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


@dataclass(frozen=True, slots=True)
class Select:
    root: Node
    subqueries: bool
    names: set[str] | None
    """In lower case, every word that may name a column; None where the query may read them all."""


def parse(engine: Engine, sql: str) -> Select:
    """Refuses all but one SELECT that gives the same rows each time."""
    tree = json.loads(
        engine.value("SELECT json_serialize_sql($1, skip_null := true, skip_empty := true)", [sql])
    )
    if tree["error"] and tree["error_type"] == "parser":
        engine.connection.extract_statements(sql)
    if tree["error"] or len(tree.get("statements", [])) != 1:
        raise PlanError("A plan is made from exactly one SELECT statement. Use WITH for steps before it.")
    (statement,) = tree["statements"]
    names: set[str] = set()
    tables: set[str] = set()
    alone: set[str] = set()
    everything = False
    for node in _nodes(statement):
        words = [word.lower() for word in node.get("column_names", []) + node.get("using_columns", [])]
        _check_repeatable(node, words)
        names.update(words)
        alone.update(words if len(words) == 1 else [])
        if node.get("type") == "BASE_TABLE":
            tables |= {node["table_name"].lower(), node.get("alias", "").lower()}
        everything |= node.get("class") in ("STAR", "POSITIONAL_REFERENCE") or node.get("ref_type") == "NATURAL"
        everything |= node.get("type") in ("PIVOT", "SHOW_REF") or node.get("function_name") == "query"
        everything |= node.get("type") == "BASE_TABLE" and "column_name_alias" in node
    subqueries = any(node.get("class") == "SUBQUERY" for node in _nodes(statement))
    return Select(statement["node"], subqueries, None if everything or alone & tables else names)


def _nodes(root: Node) -> Iterator[Node]:
    pending: list[Any] = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value


def _check_repeatable(node: Node, words: list[str]) -> None:
    function = node.get("function_name", "").lower()
    if function in RANDOM or "sample" in node:
        raise PlanError(
            f"{f'{function}()' if function in RANDOM else 'SAMPLE'} would give each rank and each run another "
            "plan. Use rand(seed, key), as in WHERE rand(0, id) < 0.1 or ORDER BY rand(0, id)."
        )
    if function in CLOCK | CLOCK_WORDS or (len(words) == 1 and words[0] in CLOCK_WORDS):
        raise PlanError(f"{function or words[0]} would give each run another plan. Pass the time in params=.")
