"""The repository's top-level data folders, which pyproject.toml installs in here."""

from pathlib import Path


def bundled_folder(name: str) -> Path:
    here = Path(__file__).parent
    return here / name if (here / name).is_dir() else here.parents[1] / name
