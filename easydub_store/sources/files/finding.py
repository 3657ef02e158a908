"""The files that a path, a folder or a glob stands for."""

import glob
import os
import re
from pathlib import Path

from easydub_store._base.errors import StoreError
from easydub_store._base.wording import natural_order, some
from easydub_store.sources.files.containers import SUFFIXES


def find_files(source: str) -> dict[str, str]:
    """Paths by their names within the folder or the glob. A name that exists is never a glob: it may hold [1, 3]."""
    path = Path(source).expanduser()
    if "://" in source or path.is_file():
        return {path.name: source}
    if path.is_dir():
        root, files = path, [file for file in path.rglob("*") if file.suffix.lower() in SUFFIXES]
    else:
        pattern = re.sub(r"[\[\]]", lambda match: glob.escape(match[0]), str(path))
        matches = glob.glob(pattern, recursive=True) or glob.glob(str(path), recursive=True)  # noqa: PTH207
        files = [Path(match).absolute() for match in matches]
        root = Path(os.path.commonpath([file.parent for file in files])) if files else path
    names = {file.relative_to(root).as_posix(): str(file) for file in files if not file.is_dir()}
    if visible := sorted((name for name in names if not re.search(r"(^|/)(\.|__MACOSX)", name)), key=natural_order):
        return {name: names[name] for name in visible}
    cause = f"holds no file ending in {some(SUFFIXES)}" if path.is_dir() else "does not exist. Check the path"
    raise StoreError(f"{source} {cause}.")
