"""Finding a user's files, in a folder or by a glob, and what their suffixes say."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path
from typing import Any

from easydub_store._base.messages import StoreError, natural_order
from easydub_store.storage.backends import read_file

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar", ".bin", ".safetensors")
SUFFIXES = (".npy", ".npz", ".csv", ".tsv", ".parquet", *(name for name in CHECKPOINT_SUFFIXES if name != ".bin"))
TEXT_SUFFIXES = (".txt", ".json", ".jsonl", ".dat")
# Files that may be notes, or may be data that would be missed.
DOUBTFUL_SUFFIXES = (*TEXT_SUFFIXES, ".bin", ".pkl", ".pickle", ".h5", ".hdf5", ".mat", ".gz", ".xlsx", ".tmp", ".part")


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def name_of(source: Any, otherwise: str = "The input") -> str:
    """What a message calls the source."""
    return os.fspath(source) if is_path(source) else otherwise


def stem_of(name: str) -> str:
    """The name without a suffix such as .npy, .pth.tar or .snappy.parquet. The point in lr_0.1 starts no suffix."""
    return re.sub(r"(?i)(\.(pth?|npy|csv|snappy|zstd|gz))?\.[a-z][a-z0-9]*$", "", name)


def is_plain_list(name: str) -> bool:
    """Whether a text file is named as a list, and not as a table, which would usually have a header."""
    return name.lower().endswith((".txt", ".dat", ".names", ".lst", ".list"))


def is_one_file(source: str) -> bool:
    return "://" in source or Path(source).expanduser().is_file()


def is_model_config(path: str) -> bool:
    """Whether the file marks its folder as a Hugging Face model's or an adapter's."""
    marks = {"config.json": b'"model_type"', "adapter_config.json": b'"peft_type"'}
    return (name := Path(path).name) in marks and marks[name] in read_file(path)


def find_files(source: str) -> dict[str, str]:
    """Paths by their names within the folder or the glob. A name that exists is never a glob: it may hold [1, 3]."""
    path = Path(source).expanduser()
    if is_one_file(source):
        return {path.name: source}
    if path.is_dir():
        root = path
        found = [path]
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
    """Lists the files under a folder at any depth, and follows links unless they lead back up."""
    if folder.resolve() in above:
        return []
    try:
        children = [child for child in folder.iterdir() if not child.name.startswith(".")]
    except OSError as error:
        raise StoreError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None
    above = above | {folder.resolve()}
    return [file for child in children for file in (_files_under(child, above) if child.is_dir() else [child])]
