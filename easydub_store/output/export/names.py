"""Methods' names as folders. A few cannot be one as they are, and get a shorter name that no other has."""

import hashlib
from collections import Counter
from collections.abc import Iterable

from easydub_store.sources.tree.patterns import as_folder_name

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

_LONGEST_FOLDER = 255 - len("method=")
_LONGEST_BEGINNING = 100


def stand_ins(methods: Iterable[str]) -> dict[str, str]:
    """For the names that are too long once escaped, differ only by case, which some disks ignore, or read as null."""
    names = set(methods)
    spellings = Counter(name.lower() for name in (*names, "null", NULL_PARTITION))
    unfit = [name for name in names if len(as_folder_name(name)) > _LONGEST_FOLDER or spellings[name.lower()] > 1]
    return {name: _shortened(name) for name in sorted(unfit)}


def _shortened(name: str) -> str:
    beginning = name
    while len(as_folder_name(beginning)) > _LONGEST_BEGINNING:
        beginning = beginning[:-1]
    return f"{beginning}~{hashlib.sha256(name.encode()).hexdigest()[:8]}"
