"""The repository's top-level data folders, which pyproject.toml maps in here."""

from pathlib import Path


def bundled_folder(installed_name: str, repository_name: str) -> Path:
    here = Path(__file__).parent
    installed = here / installed_name
    return installed if installed.is_dir() else here.parents[1] / repository_name
