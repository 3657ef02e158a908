"""Everything wrong with a tree, gathered into one report."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from easydub_store._base.errors import FileError, StoreError
from easydub_store._base.wording import natural_order, plural

_WHOLE_FOLDER = 20  # this many files of one folder with one cause share a line


class ClashError(StoreError):
    """A report in which the source contradicts the store."""


class Problems:
    def __init__(self) -> None:
        self.found: dict[str, FileError] = {}
        self.has_clash = False

    def __bool__(self) -> bool:
        return bool(self.found)

    def add(self, path: str, cause: str, fix: str) -> None:
        self.found.setdefault(path, FileError(cause, fix))

    def add_clash(self, path: str, cause: str) -> None:
        self.has_clash = True
        self.add(path, cause, "Ingest this tree into a new store, or leave that forget set out with `forget_set=`.")

    @contextmanager
    def noting(self, path: str) -> Iterator[None]:
        try:
            yield
        except FileError as error:
            self.add(path, error.cause, error.fix)

    def report(self, tree: str) -> StoreError:
        by_fix: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
        for path in sorted(self.found, key=natural_order):
            folder, name = posixpath.split(path)
            by_fix[self.found[path].fix][folder, self.found[path].cause].append(name)
        lines = [f"{tree} has {plural(len(self.found), 'problem')}, so the store was left as it was."]
        for fix, groups in by_fix.items():
            lines.append("")
            for (folder, cause), names in groups.items():
                if len(names) >= _WHOLE_FOLDER:
                    lines.append(f"  {folder}: each of {len(names):,} files, {names[0]} to {names[-1]}, {cause}")
                else:
                    lines += [f"  {posixpath.join(folder, name)} {cause}" for name in names]
            lines.append(f"  Fix: {fix}")
        return (ClashError if self.has_clash else StoreError)("\n".join(lines))
