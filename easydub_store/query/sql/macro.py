"""Table macros, each a thin SQL wrapper over functions that return lists of rows.

DuckDB applies filters on the wrapper's own columns first, so a function runs only for what is asked.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from easydub_store._base import arrow
from easydub_store._base.arrays import Ints
from easydub_store.storage.catalog import Catalog

_TYPES = {
    "VARCHAR": pa.string(),
    "INTEGER": pa.int32(),
    "BIGINT": pa.int64(),
    "FLOAT": pa.float32(),
    "DOUBLE": pa.float64(),
}


class Lists(NamedTuple):
    """The lists for some calls in a row, end to end."""

    lengths: Sequence[int] | Ints
    columns: dict[str, pa.Array]


class Function(NamedTuple):
    """`lists` takes the catalog, the default `n_oracles`, and a column for each parameter."""

    name: str
    parameters: tuple[str, ...]  # their types
    fields: dict[str, str]
    lists: Callable[..., list[Lists]]

    @property
    def return_type(self) -> str:
        return f"STRUCT({', '.join(f'{name} {kind}' for name, kind in self.fields.items())})[]"

    def call(self, catalog: Catalog, n_oracles: int | str | None, *arguments: pa.ChunkedArray) -> pa.Array:
        found = self.lists(catalog, n_oracles, *arguments)
        fields = [pa.field(name, _TYPES[kind]) for name, kind in self.fields.items()]
        rows = [pa.StructArray.from_arrays([each.columns[f.name] for f in fields], fields=fields) for each in found]
        ends = np.concatenate([[0], *(each.lengths for each in found)]).cumsum().astype(np.int32)
        return pa.ListArray.from_arrays(
            arrow.from_numpy(ends), pa.concat_arrays([pa.nulls(0, pa.struct(fields)), *rows])
        )


class Macro(NamedTuple):
    signature: str
    body: str
    functions: tuple[Function, ...]

    @property
    def name(self) -> str:
        return self.signature.partition("(")[0]
