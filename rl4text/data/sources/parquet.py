"""Parquet files as rows."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json

from rl4text.data.sources.rows import Row
from rl4text.errors import UsageError
from rl4text.support.imports import require


def read_parquet(path: str, *_: Sequence[str]) -> Iterator[Row]:
    require("pyarrow", "data")
    import pyarrow.parquet

    origin = f"{path}, row "
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            encoded = [field for field in file.schema_arrow if _needs_decoding(field.type)]
            rows = (values for batch in file.iter_batches(batch_size=1024) for values in batch.to_pylist())
            for number, values in enumerate(rows, 1):
                for field in encoded:
                    values[field.name] = _decoded(values[field.name], field.type)
                yield Row(values, number, origin, from_arrow=True)
    except (pyarrow.ArrowException, ValueError) as error:
        raise UsageError(f"{path}: not a readable Parquet file: {error}") from None


def _needs_decoding(kind: Any) -> bool:
    """Whether pyarrow gives the type as pairs (a map) or as text (JSON, which `datasets` uses for mixed messages)."""
    import pyarrow

    inner = (kind.field(index).type for index in range(kind.num_fields))
    return isinstance(kind, pyarrow.JsonType | pyarrow.MapType) or any(map(_needs_decoding, inner))


def _decoded(value: Any, kind: Any) -> Any:
    import pyarrow

    if value is None:
        return None
    if isinstance(kind, pyarrow.JsonType):
        return from_json(value)
    if isinstance(kind, pyarrow.MapType):
        return {key: _decoded(item, kind.item_type) for key, item in value}
    if isinstance(kind, pyarrow.StructType):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    return [_decoded(item, kind.field(0).type) for item in value] if kind.num_fields else value
