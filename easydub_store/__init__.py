"""A columnar store for machine-unlearning margins, with exact and fast KLOM."""

from importlib import import_module
from typing import TYPE_CHECKING

from easydub_store._base.messages import StoreError, StoreWarning

if TYPE_CHECKING:
    from easydub_store.metrics.gaussian_kl import gaussian_kl
    from easydub_store.metrics.klom import klom
    from easydub_store.metrics.margins import margins_from_logits
    from easydub_store.metrics.tokens import token_margins
    from easydub_store.opening import build_store, create_store, open_store, train_models
    from easydub_store.query.scores import Scores
    from easydub_store.query.views import View
    from easydub_store.store import Store

__all__ = [
    "Scores",
    "Store",
    "StoreError",
    "StoreWarning",
    "View",
    "build_store",
    "create_store",
    "gaussian_kl",
    "klom",
    "margins_from_logits",
    "open_store",
    "token_margins",
    "train_models",
]

# Imported on first use, so that `--help` does not wait for NumPy.
_MODULES = {
    "Scores": "query.scores",
    "Store": "store",
    "View": "query.views",
    "build_store": "opening",
    "create_store": "opening",
    "gaussian_kl": "metrics.gaussian_kl",
    "klom": "metrics.klom",
    "margins_from_logits": "metrics.margins",
    "open_store": "opening",
    "token_margins": "metrics.tokens",
    "train_models": "opening",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
