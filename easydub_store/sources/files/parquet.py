"""A user's Parquet file. A few bytes of it can stand for any number of rows, so those are counted first."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from easydub_store._base import arrow
from easydub_store._base.errors import FETCH_AGAIN, FileError
from easydub_store._base.guards import check_growth


def parse_parquet(data: bytes) -> pa.Table:
    try:
        metadata = pq.read_metadata(file := arrow.as_file(data))
        groups = [metadata.row_group(k) for k in range(metadata.num_row_groups)]
        chunks = [group.column(k) for group in groups for k in range(group.num_columns)]
        check_growth(len(data), sum(max(8 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks))
        texts = {chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"}
        table = pq.ParquetFile(file, metadata=metadata, read_dictionary=texts).read()
        coded = {k: column for k, column in enumerate(table.columns) if pa.types.is_dictionary(column.type)}
        check_growth(len(data), sum(_decoded_bytes(chunk) for column in coded.values() for chunk in column.chunks))
        for k, column in coded.items():
            table = table.set_column(k, table.field(k).name, column.cast(column.type.value_type))
    except (pa.ArrowException, OSError, ValueError):
        raise FileError("is cut off, or is not Parquet", FETCH_AGAIN) from None
    return table


def _decoded_bytes(coded: pa.DictionaryArray) -> int:
    return int(pc.sum(pc.binary_length(coded.dictionary).take(coded.indices)).as_py() or 0)
