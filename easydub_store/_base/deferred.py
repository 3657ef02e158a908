"""Arrow, imported at its first use, since scoring an array needs none of it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self._module), name)


if TYPE_CHECKING:
    import pyarrow as pa
else:
    pa = _Deferred("pyarrow")

__all__ = ["pa"]
