"""Handing a join's or a subquery's values to the scan, which DuckDB does not do for a table that Python supplies.

Where an equality ties a large table's key to something small, the small side is looked up first. The table then becomes
`(FROM table WHERE key IN (those values))`, which drops only rows that the query would have dropped itself. This works
on DuckDB's own syntax tree, and leaves alone whatever it is not sure of.
"""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import permutations, product
from typing import Any, NamedTuple

import duckdb

Node = dict[str, Any]

_LARGE = ("margins", "logits", "klom", "gaussian_kl", "klom_summary")
_SMALL = ("samples", "forget_sets", "ensembles", "models")
_KEYS = ("method", "forget_set", "epoch", "ensemble_id", "split", "model_id", "sample_id")
_MOST_ROWS = 10_000  # of the small side

_SELECT_INSIDE = re.compile(r"\s*(?:COPY\s*\((.*)\)\s*TO\s.*|CREATE[\w\s]*\sTABLE\s+\w+\s+AS\s(.*)|(.*))", re.I | re.S)
# A sign of a join or a subquery. A query without one is not parsed, which for a long IN list takes as long as its run.
_MAY_JOIN = re.compile(r"\bjoin\b|\(\s*(select|from|with|values)\b|\bfrom\b((?!\bwhere\b).)*,", re.I | re.S)
_STEADY_FUNCTIONS = {"range", "generate_series", "unnest", "list_value", "read_parquet", "min", "max", "count_star"}
_STEADY_FUNCTIONS |= {"abs", "lower", "upper", "length", "contains", "starts_with", "ends_with", "regexp_matches"}
_UNSTEADY_TYPES = re.compile("LIMIT|WINDOW|POSITIONAL")
_IN_CATALOG = """SELECT lower(table_name), true, sql FROM duckdb_tables()
                 UNION ALL SELECT lower(view_name), false, sql FROM duckdb_views() WHERE NOT internal"""
_CHANGED = "A table in this join has gained rows since the query was made. Call sql() again."


class _FromItem(NamedTuple):
    """An item of a FROM clause that is large, or else steady: cheap to read, and the same each time."""

    node: Node
    alias: str
    kinds: dict[str, str]  # of its columns
    is_large: bool


def narrowed(connection: duckdb.DuckDBPyConnection, text: str, parameters: Any, n_samples: int) -> str | None:
    """Return a statement that gives the same rows and reads less, or None if there is none."""
    inside = _SELECT_INSIDE.fullmatch(text)
    if not (inside and inside.lastindex and _MAY_JOIN.search(text) and any(name in text.lower() for name in _LARGE)):
        return None
    start, end = inside.span(inside.lastindex)
    try:
        select = _Rewriter(connection, parameters or {}, n_samples).rewrite(text[start:end])
    except (duckdb.Error, RecursionError):  # the statement as it was written then runs, or gives its own error
        return None
    return select and text[:start] + select + text[end:]


class _Rewriter:
    def __init__(self, connection: duckdb.DuckDBPyConnection, parameters: Any, n_samples: int) -> None:
        self._connection, self._n_samples = connection, n_samples
        is_named = isinstance(parameters, Mapping)
        self._parameters = parameters if is_named else {str(k): value for k, value in enumerate(parameters, 1)}
        self._ctes: list[Node] = []  # those that are in scope
        self._large = set(_LARGE)
        self._steady = dict.fromkeys(_SMALL, True)
        self._merged: set[str] = set()  # by USING, from columns that may differ in type
        self._filters: list[tuple[_FromItem, str]] = []

    def rewrite(self, text: str) -> str | None:
        root = self._parse(text)
        scopes = [node for node in _walk(root) if "cte_map" in node]
        if any(node["cte_map"]["map"] for node in scopes[1:]) or any("CTE" in node["type"] for node in scopes):
            return None
        self._merged = {name.lower() for node in _walk(root) for name in node.get("using_columns", ())} - {*_KEYS}
        if scopes:
            for cte in root["cte_map"]["map"]:
                name = cte["key"].lower()
                body = cte["value"]
                self._visit(body)
                self._steady[name] = self._is_steady(body)
                self._large = self._large | {name} if self._is_large(body) else self._large - {name}
                self._ctes.append(cte)
        self._visit(root | {"cte_map": None})
        if not self._filters or any("collate" in sql.lower() for sql in [text, *(row[2] for row in self._in_catalog)]):
            return None  # a collation makes different texts equal
        for table, condition in self._filters:
            wrapper = self._parse(f"FROM (FROM _ WHERE {condition})")["from_table"] | {"alias": table.alias}
            wrapper["subquery"]["node"]["from_table"] = dict(table.node)
            table.node.clear()
            table.node.update(wrapper)
        rewritten = self._unparse(root)
        before, after = self._run(text), self._run(rewritten)
        return rewritten if (before.columns, before.types) == (after.columns, after.types) else None

    def _visit(self, tree: Node) -> None:
        for select in _walk(tree):
            if select.get("type") != "SELECT_NODE" or select["sample"] or not self._is_large(select["from_table"]):
                continue
            conditions = _conjuncts(select["where_clause"])
            if select["from_table"]["type"] == "JOIN" or any(map(_subquery_test, conditions)):
                self._follow_equalities(self._follow_joins(select["from_table"], conditions), conditions, [])

    def _follow_joins(self, node: Node, conditions: list[Node]) -> list[_FromItem]:
        """Follow the joins' equalities, and return the tables whose rows must pass the conditions from above."""
        if node["type"] != "JOIN":
            if not ((is_large := self._is_large(node)) or self._is_steady(node)):
                return []
            rows = self._run(self._with_ctes(self._rows_of(node, [])))
            columns = zip(map(str.lower, rows.columns), map(str, rows.types), strict=True)
            kinds = {name: _kind(kind) for name, kind in columns if name not in self._merged}
            return [_FromItem(node, node["alias"] or node.get("table_name", ""), kinds, is_large)]
        if node["ref_type"] not in ("REGULAR", "CROSS") or node["join_type"] not in ("INNER", "LEFT") or node["sample"]:
            return []
        is_inner = node["join_type"] == "INNER"
        own = _conjuncts(node["condition"])
        left = self._follow_joins(node["left"], conditions + own if is_inner else conditions)
        right = self._follow_joins(node["right"], conditions + own if is_inner else [])
        for name in map(str.lower, node["using_columns"]):
            on_left = [table for table in left if name in table.kinds]
            on_right = [table for table in right if name in table.kinds]
            for first, second in product(on_left, on_right):
                self._narrow_by(second, name, first, name, conditions)
                if is_inner:
                    self._narrow_by(first, name, second, name, conditions)
        # A left join keeps all that is on its left, so only its right can be narrowed.
        one_way = [table for table in left if not table.is_large] + [table for table in right if table.is_large]
        self._follow_equalities(left + right if is_inner else one_way, own, conditions)
        return left + right if is_inner else left

    def _follow_equalities(self, tables: list[_FromItem], conditions: list[Node], others: list[Node]) -> None:
        for condition in conditions:
            if test := _subquery_test(condition):
                for table in tables:
                    if (key := _column_in(table, test[0])) and self._is_steady(test[1]):
                        self._narrow(table, key, f"FROM ({self._unparse(test[1])})")
            elif condition["type"] == "COMPARE_EQUAL":
                for ours, theirs in permutations([condition["left"], condition["right"]]):
                    for table, other in permutations(tables, 2):
                        if (key := _column_in(table, ours)) and (column := _column_in(other, theirs)):
                            self._narrow_by(table, key, other, column, conditions + others)

    def _narrow_by(self, table: _FromItem, key: str, other: _FromItem, column: str, conditions: list[Node]) -> None:
        """Keep a large table's key to the values of a small table's column, in the rows that pass the conditions."""
        if table.is_large and not other.is_large:
            own = [each for each in conditions if _is_about(other, each) and self._is_steady(each)]
            self._narrow(table, key, f"SELECT {quoted(column)} FROM ({self._rows_of(other.node, own)})")

    def _narrow(self, table: _FromItem, key: str, query: str) -> None:
        """Keep a large table to the values that a query gives, if they are few."""
        if not table.is_large or key not in _KEYS:
            return
        found = self._run(self._with_ctes(f"FROM ({query}) LIMIT {_MOST_ROWS + 1}"))
        kind = table.kinds[key]
        if not kind or [_kind(str(each)) for each in found.types] != [kind]:
            return
        rows = found.fetchall()
        values = {value for (value,) in rows if value is not None}
        if len(rows) > _MOST_ROWS or (key == "sample_id" and 2 * len(values) > self._n_samples):
            return
        ordered = sorted(values) or [-1 if kind == "integer" else ""]
        listed = ", ".join(map(str if kind == "integer" else _literal, ordered))
        # A relation is fetched later, and perhaps again. By then the small side may hold other values.
        check = f"SELECT bool_and(if(_v NOT IN ({listed}), error('{_CHANGED}'), true)) FROM ({query}) AS _(_v)"
        self._filters.append((table, f"{key} IN ({listed}) AND ({check}) IS DISTINCT FROM false"))

    def _is_large(self, tree: Node) -> bool:
        return any(node.get("table_name", "").lower() in self._large for node in _walk(tree))

    def _is_steady(self, tree: Node) -> bool:
        """Return whether this is cheap to read, and gives the same rows each time."""
        return not self._is_large(tree) and not any(
            node.get("sample")
            or node.get("distinct_on_targets")
            or _UNSTEADY_TYPES.search(str(node.get("type")))
            or (node.get("class") == "FUNCTION" and not _is_steady_function(node))
            or ("table_name" in node and (node["schema_name"] or not self._is_steady_table(node["table_name"])))
            for node in _walk(tree)
        )

    def _is_steady_table(self, name: str) -> bool:
        if name.lower() not in self._steady:
            held = [is_table for each, is_table, _ in self._in_catalog if each == name.lower()]
            return all(held) if held else _is_data_frame(name) or _is_file(name)
        return self._steady[name.lower()]

    @cached_property
    def _in_catalog(self) -> list[tuple[str, bool, str]]:
        return self._run(_IN_CATALOG).fetchall()

    def _rows_of(self, table: Node, conditions: list[Node]) -> str:
        select = self._parse("FROM _ WHERE true AND true") | {"from_table": table}
        select["where_clause"]["children"] += conditions
        return self._unparse(select)

    def _with_ctes(self, query: str) -> str:
        return self._unparse(self._parse(query) | {"cte_map": {"map": self._ctes}}) if self._ctes else query

    def _parse(self, text: str) -> Node:
        [(tree,)] = self._connection.execute("SELECT json_serialize_sql(?)", [text]).fetchall()
        statements = json.loads(tree).get("statements", [])
        return statements[0]["node"] if len(statements) == 1 else {}

    def _unparse(self, node: Node) -> str:
        tree = json.dumps({"error": False, "statements": [{"node": node}]})
        return str(self._connection.execute("SELECT json_deserialize_sql(?)", [tree]).fetchall()[0][0])

    def _run(self, _query: str) -> duckdb.DuckDBPyRelation:
        _names = self._connection.extract_statements(_query)[0].named_parameters
        return self._connection.sql(_query, params={k: v for k, v in self._parameters.items() if k in _names} or None)


def quoted(name: str) -> str:
    """Quote a column's name, which may be a user's text."""
    return '"' + name.replace('"', '""') + '"'


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _walk(tree: Any) -> Iterator[Node]:
    """Yield every node, each before those inside it."""
    pending = [tree]
    while pending:
        if isinstance(item := pending.pop(), dict):
            yield item
            pending += reversed(item.values())
        elif isinstance(item, list):
            pending += reversed(item)


def _conjuncts(condition: Node | None) -> list[Node]:
    if condition and condition["type"] == "CONJUNCTION_AND":
        return [each for child in condition["children"] for each in _conjuncts(child)]
    return [condition] if condition else []


def _subquery_test(condition: Node) -> tuple[Node, Node] | None:
    """Return the two sides of `x IN (SELECT …)` or `x = (SELECT …)`."""
    if condition.get("subquery_type") == "ANY" and condition["comparison_type"] == "COMPARE_EQUAL":
        return condition["child"], condition["subquery"]["node"]
    if condition["type"] == "COMPARE_EQUAL" and condition["right"].get("subquery_type") == "SCALAR":
        return condition["left"], condition["right"]["subquery"]["node"]
    return None


def _column_in(table: _FromItem, node: Node) -> str | None:
    *alias, name = map(str.lower, node.get("column_names") or [""])
    return name if name in table.kinds and alias in ([], [table.alias.lower()]) else None


def _is_about(table: _FromItem, condition: Node) -> bool:
    """Return whether a condition uses no other table."""
    return all(
        node.get("class") not in ("SUBQUERY", "STAR") and ("column_names" not in node or _column_in(table, node))
        for node in _walk(condition)
    )


def _kind(column_type: str) -> str:
    """Return "text" or "integer", or "" for any other type, whose equality with a key is not plain."""
    if column_type == "VARCHAR":
        return "text"
    return "integer" if column_type.endswith(("INT", "INTEGER")) else ""


def _is_steady_function(node: Node) -> bool:
    if node["function_name"] in ("read_csv", "read_json"):  # of a file, and not of a pipe
        return any(_is_file(each.get("text", "")) for each in _walk(node["arguments"][:1]))
    return bool(node["is_operator"] or node["function_name"] in _STEADY_FUNCTIONS)


def _is_file(name: str) -> bool:
    return "." in name and os.path.isfile(name)  # noqa: PTH113 (Path raises on a name that is too long)


def _is_data_frame(name: str) -> bool:
    """Return whether the caller's variable of that name can be read twice, as a stream cannot."""
    frame: Any = sys._getframe(1)
    while frame and name not in frame.f_locals and name not in frame.f_globals:
        frame = frame.f_back
    return frame and type(frame.f_locals.get(name, frame.f_globals.get(name))).__name__ in ("DataFrame", "Table")
