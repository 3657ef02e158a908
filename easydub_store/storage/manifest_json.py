"""Manifests and tombstones as JSON with a checksum. One that contradicts itself is neither read nor written."""

import hashlib
from collections import defaultdict

import msgspec

from easydub_store._base.errors import DamageError, FileError, StoreError
from easydub_store._base.guards import check_json_depth
from easydub_store._base.limits import MAX_MANIFEST_BYTES, MAX_SAMPLES, in_units
from easydub_store.storage.keys import PRETRAIN, parse_array_name
from easydub_store.storage.manifest import FORMAT, Dataset, Manifest, Segment, Tombstone

_OPENING = b'{"checksum":"%s",'
_OPENING_LENGTH = len(_OPENING % (b"0" * 64))


class _Header(msgspec.Struct):
    format: int
    pruned: bool = False


class _Commit(msgspec.Struct):
    commit: str


def encode(record: Manifest | Tombstone, where: str) -> bytes:
    try:
        body = b'"format":%d,' % FORMAT + msgspec.json.encode(record)[1:] + b"\n"
        data = _opening(body) + body
        if len(data) > MAX_MANIFEST_BYTES:
            raise StoreError(f"{where} would pass the limit of {in_units(MAX_MANIFEST_BYTES)}. Run `compact` first.")
        decode(data, where)
    except (DamageError, UnicodeEncodeError) as error:
        cause = error.cause.removeprefix("is damaged: ") if isinstance(error, DamageError) else "a name is not text"
        raise StoreError(
            f"{where} was not written, since it could not be read back ({cause}). See the limits in docs/limits.md."
        ) from None
    return data


def decode(data: bytes, where: str) -> Manifest | Tombstone:
    try:
        check_json_depth(data)
        header = msgspec.json.decode(data, type=_Header)
        if header.format > FORMAT:
            raise StoreError(
                f"{where} is in store format {header.format}, but this release reads up to format {FORMAT}. "
                "Upgrade easydub-store."
            )
        if data[:_OPENING_LENGTH] != _opening(data[_OPENING_LENGTH:]):
            raise ValueError("its checksum is wrong")
        if header.pruned:
            return msgspec.json.decode(data, type=Tombstone)
        manifest = msgspec.json.decode(data, type=Manifest)
        _check_references(manifest)
    except FileError as error:
        raise DamageError(where, error.cause) from None
    except (msgspec.MsgspecError, ValueError) as error:
        raise DamageError(where, f"is damaged: {error}") from None
    return manifest


def tombstone_for(data: bytes, version: int, where: str) -> bytes:
    """What takes the place of `data`, whatever state it is in. Its segments, which may be thousands, are not parsed."""
    try:
        commit = msgspec.json.decode(data, type=_Commit).commit
    except (msgspec.MsgspecError, ValueError, RecursionError):
        commit = ""
    return encode(Tombstone(version, commit, pruned=True), where)


def _opening(body: bytes) -> bytes:
    return _OPENING % hashlib.sha256(body).hexdigest().encode()


def _check_references(manifest: Manifest) -> None:
    dataset = manifest.dataset
    if dataset.n_samples > MAX_SAMPLES:
        raise ValueError(f"{dataset.n_samples:,} samples are past the limit of {MAX_SAMPLES:,}")
    sizes = {record.number: record.size for record in manifest.forget_sets}
    if len(sizes) < len(manifest.forget_sets) or any(size >= dataset.n_train for size in sizes.values()):
        raise ValueError("a forget set is listed twice, or leaves nothing to retain")
    if max(sizes, default=0) >= manifest.next_forget_set:
        raise ValueError("the next forget set's number is taken")
    needed = {"forget_sets": sizes, "models": manifest.segments}
    if lacking := [name for name, rows in needed.items() if rows and name not in manifest.tables]:
        raise ValueError(f"it has no {lacking[0]} table")
    held: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for segment in manifest.segments:
        _check_segment(segment, dataset, sizes)
        for name in segment.arrays:
            held[segment.method, segment.forget_set, segment.epoch, segment.first_sample, name] += segment.model_ids
    if any(len(set(models)) < len(models) for models in held.values()):
        raise ValueError("two segments hold the same model")


def _check_segment(segment: Segment, dataset: Dataset, forget_sizes: dict[int, int]) -> None:
    if segment.forget_set not in ((None,) if segment.method == PRETRAIN else forget_sizes):
        raise ValueError(f"{segment.key} has no forget set that fits it")
    for name, array in segment.arrays.items():
        number, width = parse_array_name(name)[1], array.shape[1]
        fits = width == forget_sizes.get(number) if number else segment.first_sample + width <= dataset.n_samples
        if not fits or array.shape[2:] not in ((), (dataset.n_classes,)):
            raise ValueError(f"{name} of {segment.key} has the shape {array.shape}, which does not fit the dataset")
