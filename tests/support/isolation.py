"""No test reaches a real service or uses a real login, except to download a public model by name."""

import os
import tempfile
from pathlib import Path

_SERVICE_PREFIXES = ("AWS_", "FSSPEC_", "GCSFS_", "GOOGLE_", "HF_", "STORAGE_EMULATOR_")
_CLOSED_PORT = "http://127.0.0.1:1"
_KEPT = "BEFORE_ISOLATION_"  # in the environment, so that xdist's workers inherit it


def isolate():
    """Endpoints are a closed port until a fixture sets them. The Hub's client reads its settings when imported."""
    if _KEPT + "HF_HUB_CACHE" not in os.environ:
        os.environ |= {_KEPT + name: value for name, value in _download_settings().items()}
    for name in list(os.environ):
        if name.startswith(_SERVICE_PREFIXES) or _is_proxy(name):
            del os.environ[name]
    os.environ |= {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ENDPOINT_URL": _CLOSED_PORT,
        "HF_ENDPOINT": _CLOSED_PORT,
        "HF_HOME": tempfile.mkdtemp(prefix="hf-home-"),
        "NO_GCE_CHECK": "true",
        "GCSFS_NO_TELEMETRY": "1",  # which would ask the metadata address
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # which would ask Google for the bucket's type
        "STORAGE_EMULATOR_HOST": _CLOSED_PORT,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }


def allow_downloads(monkeypatch):
    """For processes that start after this: the user's way to the Hub and their cache of models, but not their token."""
    monkeypatch.delenv("HF_ENDPOINT")
    for name, value in list(os.environ.items()):
        if name.startswith(_KEPT):
            monkeypatch.setenv(name.removeprefix(_KEPT), value)


def _is_proxy(name):
    return name.lower().endswith("_proxy") and not name.startswith(_KEPT)


def _download_settings():
    home = Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"))
    names = [name for name in os.environ if name.startswith(("HF_HUB_", "HF_ENDPOINT")) or _is_proxy(name)]
    return {"HF_HUB_CACHE": str(home / "hub")} | {name: os.environ[name] for name in names}
