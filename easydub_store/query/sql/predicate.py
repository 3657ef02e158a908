"""A pushed filter, asked about some of its columns at a time.

A column that is not yet known is given as null. SQL's three-valued logic then answers true or false where the known
columns decide, and null where they do not, for any mix of AND, OR and NOT.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
from numpy.typing import NDArray

from easydub_store._base import arrow


class Verdict(NamedTuple):
    possible: NDArray[np.bool_]
    certain: NDArray[np.bool_]


class Predicate:
    def __init__(self, expression: ds.Expression | None, schema: pa.Schema) -> None:
        self._expression, self._schema = expression, schema
        self._text = "" if expression is None else str(expression)
        # A string in the filter may spell a column's name too. That costs a column more, never a row.
        self.columns = [name for name in schema.names if name in self._text]

    def judge(self, known: dict[str, pa.Array]) -> Verdict:
        """For each row of the known columns, whether some, and whether all, rows like it pass."""
        length = len(next(iter(known.values())))
        unknown = [name for name in self.columns if name not in known]
        if self._expression is None or len(unknown) == len(self.columns) > 0 or any(map(self._sees_nulls, unknown)):
            return Verdict(np.ones(length, bool), np.full(length, self._expression is None))
        columns = known | {name: pa.nulls(length, self._schema.field(name).type) for name in unknown}
        answer = ds.dataset(pa.table(columns)).to_table({"answer": self._expression}, use_threads=False)["answer"]
        codes = arrow.to_numpy(answer.cast(pa.int8()))
        return Verdict(codes != 0, codes == 1)

    def apply(self, batch: pa.RecordBatch) -> list[pa.RecordBatch]:
        return ds.dataset(batch).to_table(filter=self._expression, use_threads=False).to_batches()

    def _sees_nulls(self, name: str) -> bool:
        """Whether the filter has a test that gives a definite answer for null, and so cannot take it for unknown."""
        n_guards = self._text.count(f"if_else(is_valid({name})")  # DuckDB's IN, which keeps null as null
        n_tests = max(self._text.count(f"is_valid({name})"), self._text.count(f"is_in({name},"))
        return f"is_null({name}," in self._text or n_tests > n_guards
