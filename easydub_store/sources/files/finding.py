"""The files that a path, a folder or a glob stands for."""

import glob
import os
import re
from pathlib import Path

from easydub_store._base.errors import StoreError
from easydub_store._base.wording import natural_order


def is_one_file(source: str) -> bool:
    return "://" in source or Path(source).expanduser().is_file()


def find_files(source: str) -> dict[str, str]:
    """Paths by their names within the folder or the glob. A name that exists is never a glob: it may hold [1, 3]."""
    path = Path(source).expanduser()
    if is_one_file(source):
        return {path.name: source}
    if path.is_dir():
        root, found = path, [path]
    else:
        pattern = re.sub(r"[\[\]]", lambda match: glob.escape(match[0]), str(path))
        matches = glob.glob(pattern, recursive=True) or glob.glob(str(path), recursive=True)  # noqa: PTH207
        found = [Path(match).absolute() for match in matches]
        root = Path(os.path.commonpath([each.parent for each in found])) if found else path
    files = [file for each in found for file in (_files_under(each, set()) if each.is_dir() else [each])]
    names = {file.relative_to(root).as_posix(): str(file) for file in files}
    if visible := sorted((name for name in names if not re.search(r"(^|/)(\.|__MACOSX)", name)), key=natural_order):
        return {name: names[name] for name in visible}
    raise StoreError(f"{source} {'holds no file' if found else 'does not exist'}. Check the path.")


def _files_under(folder: Path, above: set[Path]) -> list[Path]:
    """Through links too, as long as they do not lead back up. A folder that cannot be listed is an error."""
    if folder.resolve() in above:
        return []
    try:
        children = [child for child in folder.iterdir() if not child.name.startswith(".")]
    except OSError as error:
        raise StoreError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None
    above = above | {folder.resolve()}
    return [file for child in children for file in (_files_under(child, above) if child.is_dir() else [child])]
