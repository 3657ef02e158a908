"""A lazy table as an Arrow dataset, which any DuckDB can scan. Its filter arrives as an expression for Arrow."""

from functools import reduce
from math import prod
from operator import and_
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow.fs import LocalFileSystem

from easydub_store._base import arrow
from easydub_store.query.sql.scan import Batches, Between, Known, LazyTable, Predicate, as_reader


class LazyDataset(ds.InMemoryDataset):  # type: ignore[misc]  # (a bare Dataset subclass crashes)
    def __init__(self, table: LazyTable) -> None:
        super().__init__(pa.Table.from_batches([], table.schema))
        self._table = table

    def scanner(self, columns: list[str] | None = None, filter: ds.Expression | None = None, **_: Any) -> Any:
        """Stand in for Arrow's own scanner, which reads far ahead and would defeat LIMIT."""
        schema = self._select(columns or self.schema.names)
        return SimpleNamespace(to_reader=lambda: as_reader(schema, self._batches(schema, filter)))

    def _select(self, names: list[str]) -> pa.Schema:
        return pa.schema([self.schema.field(name) for name in dict.fromkeys(names)])

    def _batches(self, schema: pa.Schema, expression: ds.Expression | None) -> Batches:
        predicate = Predicate() if expression is None else _ArrowFilter(expression, self.schema)
        if set(predicate.columns).issubset(self._table.keys):
            yield from self._table.scan(schema, predicate)
            return
        for batch in self._table.scan(self._select([*schema.names, *predicate.columns]), predicate):
            yield from ds.dataset(batch).to_table(schema.names, filter=expression, use_threads=False).to_batches()


class _ArrowFilter(Predicate):
    """A filter that Arrow works out. Unknown columns are null, so the answer is null unless the others decide it."""

    def __init__(self, expression: ds.Expression, schema: pa.Schema) -> None:
        self._expression = expression
        self._schema = schema
        self._text = str(expression)
        # A string in the filter may spell a column's name too. That costs a column more, never a row.
        self.columns = [name for name in schema.names if name in self._text] or schema.names[:1]

    def _test(self, known: Known, shape: tuple[int, ...]) -> Any:
        if windows := {name: column for name, column in known.items() if isinstance(column, Between)}:
            return self._test_windows(windows)
        unknown = [name for name in self.columns if name not in known]
        if unknown == self.columns or any(map(self._sees_nulls, unknown)):
            return True
        columns = {name: self._array(name, known.get(name), shape) for name in self.columns}
        answer = ds.dataset(pa.table(columns)).to_table({"answer": self._expression}, use_threads=False)["answer"]
        codes = arrow.to_numpy(answer.cast(pa.int8())).reshape(shape)  # with -1 for null
        return codes != 0 if unknown else codes == 1

    def _test_windows(self, windows: dict[str, Between]) -> Any:
        # Arrow reasons about ranges only to skip a dataset's files, so each window poses as a file, never opened.
        bounds = [
            [(ds.field(name) >= int(low)) & (ds.field(name) <= int(high)) for low, high in zip(*column, strict=True)]
            for name, column in windows.items()
        ]
        guarantees = [reduce(and_, each) for each in zip(*bounds, strict=True)]
        names = [str(number) for number in range(len(guarantees))]
        files = ds.FileSystemDataset.from_paths(names, self._schema, ds.IpcFileFormat(), LocalFileSystem(), guarantees)
        return np.isin(names, [fragment.path for fragment in files.get_fragments(self._expression)])

    def _array(self, name: str, column: Any, shape: tuple[int, ...]) -> pa.Array:
        kind = self._schema.field(name).type
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        if column is None:
            return pa.nulls(prod(shape), kind)
        if isinstance(column, np.ndarray):
            return arrow.from_numpy(np.broadcast_to(column, shape)).cast(kind)
        return arrow.from_list(column, kind) if isinstance(column, list) else arrow.repeat(column, kind, prod(shape))

    def _sees_nulls(self, name: str) -> bool:
        """Return whether the filter gives a definite answer for a null there, which then cannot stand for unknown."""
        n_guards = self._text.count(f"if_else(is_valid({name})")  # DuckDB 2's IN, which keeps null as null
        n_tests = max(self._text.count(f"is_valid({name})"), self._text.count(f"is_in({name},"))
        return f"is_null({name}," in self._text or n_tests > n_guards
