"""A lazy table as one of DuckDB 2's own sources, whose filters arrive as trees and are worked out in NumPy.

That needs no `pyarrow.dataset`, which imports pandas. The hook is private, so it is tried before it is trusted.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import eq, ge, gt, le, lt, ne
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from duckdb._sources import ArrowScanSource
from duckdb._sources.nodes import Binary, Col, In, Lit, Node, Postfix, Unary

from easydub_store._base import arrow
from easydub_store.query.sql.scan import Batches, Between, Known, LazyTable, Predicate, as_reader

_COMPARISONS = {"=": eq, "!=": ne, "<": lt, "<=": le, ">": gt, ">=": ge}

_Condition = Callable[[Known], Any]


class Source(ArrowScanSource):
    schema_is_stable = True
    obj: LazyTable

    def rows(self) -> int:
        return self.obj.n_rows

    def accepts(self, predicate: Node) -> bool:
        try:
            _Filter([predicate], self.obj.keys)
        except (NotImplementedError, RecursionError):  # DuckDB then applies it itself
            return False
        return True

    def stream(self, columns: Sequence[int] | None, filters: Sequence[Node]) -> tuple[object, bool]:
        table = self.obj
        schema = table.schema if columns is None else pa.schema([table.schema[number] for number in columns])
        batches = table.scan(schema, _Filter(filters, table.keys))
        return as_reader(schema, batches).__arrow_c_stream__(), columns is not None

    def __arrow_c_schema__(self) -> object:
        return self.obj.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.stream(None, ())[0]


def works(connection: duckdb.DuckDBPyConnection) -> bool:
    """Return whether DuckDB still hands a source its filter and columns in the way that `Source` takes them."""
    rows = [{"k": k, "name": "ab"[k % 2], "negative": -k} for k in range(8)]
    scanned = []

    def scan(schema: pa.Schema, predicate: Predicate) -> Batches:
        scanned.extend(predicate.keep(rows, dict))
        yield from arrow.from_rows(scanned, schema).to_batches()

    schema = pa.schema({"k": pa.int64(), "name": pa.string(), "negative": pa.int64()})
    with connection.cursor() as cursor:
        cursor.register("probe", Source(LazyTable(schema, scan, len(rows), schema.names)))
        found = cursor.execute("SELECT negative, k FROM probe WHERE k > 1 AND k IN (1, 3, 4, 7) AND name = 'b'")
        return found.fetchall() == [(-3, 3), (-7, 7)] and len(scanned) < len(rows)


class _Filter(Predicate):
    """DuckDB's filter trees, compiled. It raises NotImplementedError for any but plain tests of the `keys`."""

    def __init__(self, nodes: Sequence[Node], keys: Collection[str]) -> None:
        self._keys = keys
        self.columns: set[str] = set()
        self._tests = [self._compile(node, True) for node in nodes]

    def _test(self, known: Known, shape: tuple[int, ...]) -> Any:
        return _joined(np.logical_and, self._tests, known)

    def _compile(self, node: Node, truth: bool) -> _Condition:
        """Return a test of where a condition can have this truth. Where it is null, it has neither."""
        match node:
            case Binary(op="AND" | "OR" as op):
                join = np.logical_and if (op == "AND") == truth else np.logical_or  # by De Morgan's laws
                return partial(_joined, join, [self._compile(operand, truth) for operand in _operands(node, op)])
            case Unary(op="NOT", operand=operand):
                return self._compile(operand, not truth)
            case Postfix(op="IS NULL" | "IS NOT NULL" as op, operand=column):
                wants_null = (op == "IS NULL") == truth
                return _Leaf(self._name(column), lambda values: np.full(values.shape, not wants_null), (), wants_null)
            case Binary(op=op, left=column, right=Lit(value=int() | str() as value)) if op in _COMPARISONS:
                return _Leaf(self._name(column), lambda values: _COMPARISONS[op](values, value) == truth, [value])
            case In(operand=column, values=literals):
                members = [getattr(literal, "value", None) for literal in literals]
                if (kinds := set(map(type, members))) in ({int}, {str}):
                    array = np.array(members, np.int64 if kinds == {int} else object)
                    return _Leaf(self._name(column), lambda values: np.isin(values, array) == truth, array)
        raise NotImplementedError

    def _name(self, column: Node) -> str:
        match column:
            case Col(parts=(name,)) if name in self._keys:
                self.columns.add(name)
                return name
        raise NotImplementedError


@dataclass
class _Leaf:
    """A test of one column."""

    name: str
    holds: Callable[[Any], Any]  # of values that are not null
    turns: Any  # the values at which its answer can change
    holds_for_null: bool = False

    def __call__(self, known: Known) -> Any:
        if self.name not in known:
            return True
        column = known[self.name]
        if isinstance(column, np.ndarray):
            return self.holds(column)
        if isinstance(column, Between):
            turns = np.sort(self.turns)
            has_turn = np.searchsorted(turns, column.least) < np.searchsorted(turns, column.greatest, side="right")
            return has_turn | self.holds(column.least)
        values = np.array(column, object, ndmin=1)
        is_valid = np.array([value is not None for value in values])
        holds = np.full(len(values), self.holds_for_null)
        holds[is_valid] = self.holds(values[is_valid])
        return holds


def _operands(node: Node, op: str) -> list[Node]:
    """Return the operands of a chain of one operator, which may be too long to recurse through."""
    operands = []
    pending = [node]
    while pending:
        match pending.pop():
            case Binary() as link if link.op == op:
                pending += [link.left, link.right]
            case operand:
                operands.append(operand)
    return operands


def _joined(join: np.ufunc, tests: list[_Condition], known: Known) -> Any:
    return reduce(join, (test(known) for test in tests), join.identity)
