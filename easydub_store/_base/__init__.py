"""What every layer uses: messages, limits, threads, and small helpers for arrays."""

from pathlib import Path


def bundled_folder(name: str) -> Path:
    """Find one of the repository's top-level data folders, which pyproject.toml installs in here."""
    here = Path(__file__).parent
    return here / name if (here / name).is_dir() else here.parents[1] / name
