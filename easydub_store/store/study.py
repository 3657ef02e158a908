"""Keeping a whole study in one store."""

from typing import Any

from easydub_store.store.base import Base


class Study(Base):
    def annotate(self, table: Any) -> None:
        """Add your own columns to `samples`, and move to the new version.

        `table` is a data frame, an Arrow table, a dict of columns or a file, with `sample_id` or `sequence_id`.
        The rows given replace those that a column had. A column `label` fills in labels that the store lacks.
        """
        from easydub_store.write.annotate import annotate

        self._catalog = annotate(self._latest(), table)
