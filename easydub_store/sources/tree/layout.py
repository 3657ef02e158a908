"""A layout: the TOML file that says where a tree keeps what, in path patterns with {placeholders}.

ingest/README.md describes the keys. A pattern is matched by listing only the folders that it leaves open.
"""

import os
import posixpath
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, unquote

import msgspec
from msgspec import Struct, field

from easydub_store._base import bundled_folder
from easydub_store._base.limits import MAX_LAYOUT_BYTES, MAX_LAYOUT_LINE_LENGTH, MAX_NESTING, in_units
from easydub_store._base.messages import StoreError, naming, some
from easydub_store.sources.text import decode_text
from easydub_store.storage.backends.base import Listed
from easydub_store.storage.keys import PRETRAIN
from easydub_store.storage.manifest import Index, MethodName

Bindings = Mapping[str, Any]  # the value of each placeholder: a name, a number, or None for no epoch
SplitName = Literal["train", "retain", "forget", "val"]

_NUMBERED = {"forget_set": "[0-9]{1,9}", "model_id": "[0-9]{1,9}", "epoch": "[0-9]{1,9}|none"}
_NAMES = (*_NUMBERED, "method", "samples", "quantity", "dataset", "architecture")
_PLACEHOLDER = re.compile(r"\{(\w*)\}")


class Rule(Struct, forbid_unknown_fields=True):
    """One [[files]] entry: where a method's arrays for some samples are."""

    path: str
    samples: SplitName | list[SplitName]
    method: MethodName | None = None
    epoch: Index | None = None

    def __post_init__(self) -> None:
        names = _check_pattern(self.path)
        if (self.method is None) != ("method" in names):
            raise ValueError("give either the key `method` or a {method} in the path")
        if len(self.all_samples) > 1 and "samples" not in names:
            raise ValueError("several `samples` need a {samples} in the path")
        if self.method == PRETRAIN and "retain" in self.all_samples:
            raise ValueError("pretrain models have no retain split; their whole training set is `train`")
        if (self.method != PRETRAIN or "forget" in self.all_samples) != ("forget_set" in names):
            raise ValueError("{forget_set} belongs in every path but those of pretrain's train and val")

    @property
    def all_samples(self) -> list[SplitName]:
        return [self.samples] if isinstance(self.samples, str) else self.samples


class KnownForgetSet(Struct, forbid_unknown_fields=True):
    size: int
    sum: int
    description: str


class KnownDataset(Struct, forbid_unknown_fields=True):
    class_names: tuple[str, ...] = ()
    n_train: int | None = None
    n_val: int | None = None
    forget_sets: tuple[KnownForgetSet, ...] = ()
    recipes: dict[str, dict[str, str | int | float | bool]] = field(default_factory=dict)


class Layout(Struct, forbid_unknown_fields=True):
    forget_sets: str
    files: list[Rule]
    labels: str | None = None
    checkpoints: dict[str, str] = field(default_factory=dict)
    datasets: dict[str, KnownDataset] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if "forget_set" not in _check_pattern(self.forget_sets):
            raise ValueError("`forget_sets` needs a {forget_set}")
        for pattern in filter(None, [*self.checkpoints.values(), self.labels]):
            _check_pattern(pattern)
        if not self.files:
            raise ValueError("it has no [[files]]")
        for method in {rule.method for rule in self.files}:
            given = [samples for rule in self.files if rule.method == method for samples in rule.all_samples]
            covers_train = "train" in given or {"retain", "forget"} <= set(given)
            if len(given) != len(set(given)) or not covers_train:
                raise ValueError(f"{method or '{method}'} needs one path for train, or one each for retain and forget")
            if "val" not in given and any("val" in rule.all_samples for rule in self.files):
                raise ValueError(f"{method or '{method}'} needs a path for val, since other methods have one")

    def rules(self, method: str) -> dict[str, Rule]:
        """Return a method's rules, by their samples. A method that no rule names gets the rules with a {method}."""
        named = method if any(rule.method == method for rule in self.files) else None
        return {samples: rule for rule in self.files if rule.method == named for samples in rule.all_samples}

    def dataset(self, name: str | None) -> KnownDataset:
        """Return what the layout says of a dataset. With no name, that is its only dataset, if it has just one."""
        if name is None and len(self.datasets) == 1:
            [name] = self.datasets
        return self.datasets.get(name or "dataset", KnownDataset())

    def top_names(self) -> dict[str, bool]:
        """Map the first component of each path to whether it is a folder."""
        paths = [fill(rule.path, {"quantity": name}) for rule in self.files for name in ("margins", "logits")]
        return {path.split("/")[0]: "/" in path for path in paths}

    def is_root(self, entries: list[Listed]) -> bool:
        """Whether a folder with these entries is the root of a tree in this layout."""
        tops = self.top_names()
        return any(
            entry.is_folder == tops[top] and _regex(top).fullmatch(entry.name) for top in tops for entry in entries
        )


def bundled_layouts() -> dict[str, Path]:
    paths = sorted(bundled_folder("ingest").glob("*.toml"), key=lambda path: path.stem != "easydub")
    return {path.stem: path for path in paths}


def load_layout(name_or_file: str | os.PathLike[str]) -> Layout:
    bundled = bundled_layouts().get(os.fspath(name_or_file))
    path = bundled or Path(name_or_file)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_LAYOUT_BYTES + 1)
        if len(data) > MAX_LAYOUT_BYTES:
            raise ValueError(f"it is larger than the limit of {in_units(MAX_LAYOUT_BYTES)}")
        with naming(str(path)):
            text = data.decode() if bundled else decode_text(data)  # detecting an encoding is slow to start
        lines = text.splitlines()
        if any(len(line) > MAX_LAYOUT_LINE_LENGTH for line in lines):  # tomllib is quadratic in a key's dots
            raise ValueError(f"it has a line past the limit of {MAX_LAYOUT_LINE_LENGTH} characters")
        return msgspec.convert(tomllib.loads("\n".join(lines)), Layout)
    except OSError as error:
        raise StoreError(
            f"Cannot read the layout {path}: {error.strerror}. Give a TOML file, or one of: {some(bundled_layouts())}."
        ) from None
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise StoreError(f"{path} is not a valid layout: {error}. Compare it with ingest/easydub.toml.") from None


def _check_pattern(pattern: str) -> set[str]:
    names = placeholders(pattern)
    if unknown := names - set(_NAMES):
        raise ValueError(f"{{{min(unknown)}}} is not a placeholder; they are {some(_NAMES)}")
    if "\\" in pattern or "\0" in pattern or {"", ".", ".."} & set(pattern.split("/")):
        raise ValueError(f"{pattern!r} must be a path inside the tree, with forward slashes")
    if pattern.count("/") >= MAX_NESTING:
        raise ValueError(f"{pattern[:40]!r}… has more folders than the limit of {MAX_NESTING}")
    return names


def placeholders(pattern: str) -> set[str]:
    return set(_PLACEHOLDER.findall(pattern))


def as_folder_name(text: str) -> str:
    """Escape any text to one harmless path component, from which `unquote` restores it."""
    return re.sub(r"^\.|\.$", "%2E", quote(text, safe=""))


def fill(pattern: str, bindings: Bindings) -> str:
    """Replace the placeholders that are bound. An ensemble with no epoch is written as epoch `none`."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in bindings:
            return match[0]
        text = "none" if bindings[match[1]] is None else str(bindings[match[1]])
        return as_folder_name(text) if match[1] == "method" else text

    return _PLACEHOLDER.sub(value, pattern)


def expand(
    pattern: str, bindings: Bindings, entries: Callable[[str], list[Listed]], folder: str = "", folders: bool = False
) -> Iterator[tuple[Bindings, str, Listed]]:
    """Yield the bindings, path and entry of each file, or folder, that matches a pattern. Hidden names never do."""
    head, _, rest = pattern.partition("/")
    head = fill(head, bindings)
    if rest and not placeholders(head):
        yield from expand(rest, bindings, entries, posixpath.join(folder, head), folders)
        return
    regex = _regex(head)
    for entry in entries(folder):
        if entry.is_folder == (bool(rest) or folders) and (match := regex.fullmatch(entry.name)):
            found = {**bindings, **{name: _parse(name, text) for name, text in match.groupdict().items()}}
            path = posixpath.join(folder, entry.name)
            if rest:
                yield from expand(rest, found, entries, path, folders)
            else:
                yield found, path, entry


@lru_cache(maxsize=256)
def _regex(component: str) -> re.Pattern[str]:
    parts = [r"(?!\.)"]
    seen = set()
    for k, piece in enumerate(_PLACEHOLDER.split(component)):
        if k % 2 == 0:
            parts.append(re.escape(piece))
        elif piece in seen:
            parts.append(f"(?P={piece})")
        else:
            seen.add(piece)
            parts.append(f"(?P<{piece}>{_NUMBERED.get(piece, '.+')})")
    return re.compile("".join(parts))


def _parse(name: str, text: str) -> str | int | None:
    if name in _NUMBERED:
        return None if text == "none" else int(text)
    return unquote(text) if name == "method" else text
