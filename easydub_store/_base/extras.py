"""Optional packages, imported when first needed."""

from importlib import import_module
from types import ModuleType

from easydub_store._base.errors import StoreError


def require(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise StoreError(
            f"This needs {module.partition('.')[0]}, which did not import ({error}). "
            f"In your clone of easydub-store, run: pip install '.[{extra}]' (the extra is easydub-store[{extra}])."
        ) from None
