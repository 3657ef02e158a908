"""Which entries of an input are the values. Each of the others is known not to matter, or the input is refused."""

from collections.abc import Callable, Iterable

from easydub_store._base.errors import FileError
from easydub_store._base.notices import warn
from easydub_store._base.wording import some
from easydub_store.sources.arrays.columns import is_same, row_filter
from easydub_store.sources.arrays.context import Context
from easydub_store.sources.arrays.entries import Entry
from easydub_store.sources.arrays.side_ids import says_ids
from easydub_store.sources.arrays.vocabulary import OTHER_MODELS
from easydub_store.sources.files.containers import DOUBTFUL_SUFFIXES, SUFFIXES, TEXT_SUFFIXES, stem_of


def files_to_open(files: list[Entry], context: Context, is_glob: bool) -> list[Entry]:
    """By their names alone, since a file that is not wanted may be large, or of a kind that we cannot read."""
    if len(files) == 1 and not files[0].is_found:
        return files
    usable = _keep(files, set(_of_known_kinds(files, is_glob)).__contains__, context)
    ids = [file for file in usable if says_ids(file.name)]
    others = [file for file in usable if not says_ids(file.name)]
    if context.key and not row_filter(context.key):
        others = _keep(others, lambda file: file.matches(context.key or ""), context)
    return [*by_name(others, context), *ids]


def by_key(entries: list[Entry], context: Context, is_table: Callable[[Entry], bool]) -> list[Entry]:
    """A key may also name a table's column or a checkpoint's weights, which is not decided here."""
    key = context.key
    if key is None or row_filter(key):
        return entries
    matching = [entry for entry in entries if entry.matches(key) or entry.matches(f"epoch_{key}")]
    chosen = matching or [entry for entry in entries if is_table(entry)]
    if not chosen and (len(entries) > 1 or entries[0].keys):
        raise FileError(f"has no {key!r}, only {some(entries, 12)}", "Name the one that holds the margins with `key=`.")
    return chosen or entries


def by_name(entries: list[Entry], context: Context) -> list[Entry]:
    if wanted := row_filter(context.key):
        column, value = wanted
        kept = [entry for entry in entries if is_same(entry.name.columns.get(column, value), value)]
        if not kept:
            found = dict.fromkeys(entry.name.columns[column] for entry in entries)
            raise FileError(f"has no {column}={value}, only {some(found)}", "Check `key=`.")
        entries = kept
    entries = _keep(entries, lambda entry: not entry.name.is_companion, context)
    entries = _of_this_forget_set(entries, context)
    preferred = context.quantity or "margins"
    covered = {entry.name.cover for entry in entries if entry.name.quantity == preferred}
    if covered:  # margins beside their logits
        is_said = bool(context.quantity) or None in covered
        has_twin = {cover: is_said or cover in (*covered, None) for cover in {entry.name.cover for entry in entries}}
        entries = _keep(entries, lambda e: e.name.quantity in (preferred, None) or not has_twin[e.name.cover], context)
    plain = {(entry.file, entry.name.cover) for entry in entries if entry.keys and _is_plain_key(entry)}
    return _keep(entries, lambda entry: not _is_outranked(entry, plain), context)


def _keep(entries: list[Entry], is_wanted: Callable[[Entry], bool], context: Context) -> list[Entry]:
    """All of them if none is wanted: a lone array is the values, whatever it is called."""
    verdicts = list(map(is_wanted, entries))
    if not any(verdicts):
        return entries
    context.skipped += [str(entry) for entry, is_kept in zip(entries, verdicts, strict=True) if not is_kept]
    return [entry for entry, is_kept in zip(entries, verdicts, strict=True) if is_kept]


def _of_known_kinds(files: list[Entry], is_glob: bool) -> list[Entry]:
    """A file of another kind counts if it is named as the data is, and does not merely stand beside one of them."""

    def ending_in(suffixes: Iterable[str]) -> list[Entry]:
        return [file for file in files if file.file.lower().endswith(tuple(suffixes))]

    known = ending_in(SUFFIXES) or (files if is_glob else ending_in(TEXT_SUFFIXES))
    if not known:
        raise FileError(f"holds no file ending in {some(SUFFIXES, 20)}", "Check the path.")
    stems, patterns = {stem_of(file.file) for file in known}, {file.name.pattern for file in known}
    doubtful = [file for file in ending_in(DOUBTFUL_SUFFIXES) if stem_of(file.file) not in stems]
    alike = [file for file in doubtful if file.name.quantity or (file.name.fields and file.name.pattern in patterns)]
    return [*known, *alike]


def _of_this_forget_set(entries: list[Entry], context: Context) -> list[Entry]:
    numbers = {entry.name.forget_set for entry in entries if entry.name.forget_set is not None}
    if not context.forget_set or numbers <= {context.forget_set}:
        return entries
    if context.forget_set not in numbers:
        if len(numbers) > 1 or any("forget_set" in entry.name.columns for entry in entries):
            raise FileError(f"has values for forget set {some(sorted(numbers))} only", "Check `forget_set=`.")
        warn(f"{entries[0]} is named for forget set {some(numbers)}, but is read for set {context.forget_set}.")
        return entries
    context.skipped.append(f"forget set {some(sorted(numbers - {context.forget_set}))}")
    return [entry for entry in entries if entry.name.forget_set in (None, context.forget_set)]


def _is_plain_key(entry: Entry) -> bool:
    return entry.own_name.is_plain and not entry.own_name.fields


def _is_outranked(entry: Entry, plain: set[tuple[str, str | None]]) -> bool:
    """Keys were saved together, so beside `margins` an `entropy` or an `oracle_margins` is something else."""
    if not entry.keys or _is_plain_key(entry):
        return False
    name = entry.own_name
    has_rival = (entry.file, None) in plain or (entry.file, entry.name.cover) in plain
    return has_rival and (not name.quantity or not OTHER_MODELS.isdisjoint(name.words))
