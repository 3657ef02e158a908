"""A manifest: one version of a store as typed records, and the checks that refuse one which contradicts itself.

It holds no paths, only ids of hexadecimal digits, so nothing in it can point outside the store. An id's first two
digits name a folder, since hosts limit a folder's entries; those of format 1 have no such digits.
"""

import hashlib
import os
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from math import prod
from operator import le, lt
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from easydub_store._base import limits
from easydub_store.storage.keys import PRETRAIN, SPLITS, EnsembleKey, parse_array_name
from easydub_store.storage.settings import spellings_of

FORMAT = 2
NEWEST_FORMAT = 3  # of a version with tags or a tokenizer, which a reader of format 2 would drop
ID = "(?:[0-9a-f]{2}/)?[0-9a-f]{16}"
CRC_BYTES = TAG_BYTES = 4
SPARE_MODEL_ROWS = 64

Id = Annotated[str, Meta(pattern=rf"\A{ID}\Z")]
Sha256 = Annotated[str, Meta(min_length=64, max_length=64)]
ArrayName = Annotated[str, Meta(pattern=r"\A(forget_[1-9][0-9]{0,9}_)?(margins|logits)\Z")]
MethodName = Annotated[str, Meta(min_length=1, max_length=limits.MAX_NAME_LENGTH)]
ShortText = Annotated[str, Meta(max_length=limits.MAX_NAME_LENGTH)]
Description = Annotated[str, Meta(max_length=limits.MAX_DESCRIPTION_LENGTH)]
Index = Annotated[int, Meta(ge=0, le=limits.MAX_ID)]
Count = Annotated[int, Meta(ge=1, le=limits.MAX_ID)]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Crc32 = Annotated[int, Meta(ge=0, lt=2**32)]
Origin = Literal["ingested", "added", "trained"]


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    pass


class Content(Record, frozen=True):
    size: Annotated[int, Meta(ge=0, le=limits.MAX_FILE_BYTES)]
    sha256: Sha256

    @staticmethod
    def of(data: bytes | memoryview) -> "Content":
        return Content(len(data), hashlib.sha256(data).hexdigest())


class TableFile(Record, frozen=True):
    id: Id
    content: Content
    n_rows: Index | None = None  # format 1 does not say

    @property
    def path(self) -> str:
        return f"tables/{self.id}.parquet"


class Array(Record, frozen=True):
    """The layout of float32 values (model, sample[, class]). A shard holds `shard_rows` models, or part of one."""

    shape: Annotated[tuple[Count, ...], Meta(min_length=2, max_length=3)]
    chunk: tuple[Count, Count]
    shard_rows: Count
    shards: tuple[Content, ...] = ()
    source: str | None = None  # a digest of the source files' stamps, by which ingest sees that they are unchanged
    seals: tuple[Crc32, ...] = ()  # one a shard, which its chunks' tags tie them to. Format 1 has none
    shard_chunks: Count | None = None  # the chunks in a shard, where one model is too large for it

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return self.chunk + self.shape[2:]

    @property
    def value_bytes(self) -> int:
        return 4 * prod(self.chunk_shape)

    @property
    def chunk_bytes(self) -> int:
        return self.value_bytes + CRC_BYTES + (TAG_BYTES if self.seals else 0)

    @property
    def chunks_across(self) -> int:
        return -(-self.shape[1] // self.chunk[1])

    @property
    def shard_across(self) -> int:
        """The width of one shard, in chunks."""
        return self.shard_chunks or self.chunks_across

    @property
    def shards_across(self) -> int:
        return -(-self.chunks_across // self.shard_across)

    @property
    def n_shards(self) -> int:
        return -(-self.shape[0] // self.shard_rows) * self.shards_across

    @property
    def separator(self) -> str:
        """The separator in Zarr's keys. A model in many shards gets a folder, since hosts limit a folder's entries."""
        return "/" if self.shard_chunks else "."

    def shard_key(self, shard: int) -> str:
        place = (*divmod(shard, self.shards_across), 0)[: len(self.shape)]
        return self.separator.join(["c", *map(str, place)])

    def locate(self, row_band: int, column_band: int) -> tuple[int, int]:
        """The shard and the slot of the chunk at that place in the grid of chunks."""
        down, band = divmod(row_band, self.shard_rows // self.chunk[0])
        along, column = divmod(column_band, self.shard_across)
        return down * self.shards_across + along, band * self.shard_across + column

    def rows_of(self, shard: int) -> range:
        first = shard // self.shards_across * self.shard_rows
        return range(first, min(first + self.shard_rows, self.shape[0]))

    def columns_of(self, shard: int) -> range:
        width = self.shard_across * self.chunk[1]
        first = shard % self.shards_across * width
        return range(first, min(first + width, self.shape[1]))

    def n_chunks(self, shard: int) -> int:
        return -(-len(self.rows_of(shard)) // self.chunk[0]) * -(-len(self.columns_of(shard)) // self.chunk[1])

    @property
    def index_entries(self) -> int:
        return self.shard_rows // self.chunk[0] * self.shard_across

    def shard_bytes(self, shard: int) -> int:
        return self.n_chunks(shard) * self.chunk_bytes + 16 * self.index_entries + CRC_BYTES

    def is_consistent(self) -> bool:
        if self.seals and len(self.seals) != len(self.shards):
            return False
        layout = self.shape, self.chunk, self.shard_rows, self.shard_chunks, bool(self.seals)
        return _has_sizes(*layout, *[shard.size for shard in self.shards])


@lru_cache(maxsize=256)  # a store may have thousands of arrays, but few layouts
def _has_sizes(
    shape: tuple[int, ...], chunk: tuple[int, int], shard_rows: int, shard_chunks: int | None, sealed: bool, *sizes: int
) -> bool:
    array = Array(shape, chunk, shard_rows, seals=(0,) if sealed else (), shard_chunks=shard_chunks)
    return (
        all(map(le, chunk, shape))
        and not shard_rows % chunk[0]
        and not (shard_chunks and shard_rows > 1)
        and len(sizes) == array.n_shards
        and all(size == array.shard_bytes(shard) for shard, size in enumerate(sizes))
    )


class OfEnsemble(Record, frozen=True):
    method: MethodName
    forget_set: Count | None
    epoch: Index | None

    @property
    def key(self) -> EnsembleKey:
        return EnsembleKey(self.method, self.forget_set, self.epoch)


class Segment(OfEnsemble, frozen=True):
    id: Id
    origin: Origin
    model_ids: tuple[Index, ...]
    metadata: Content  # of the group's zarr.json, which lists the segment's other small files
    arrays: dict[ArrayName, Array]
    first_sample: Index = 0
    splits: tuple[Literal["retain", "forget", "val"], ...] = ()  # set only where a method lacks some
    written_as: MethodName | None = None  # the method that its zarr.json names, if it has been renamed since
    fingerprints: tuple[Crc32, ...] = ()  # one a model, by which an append finds repeats without reading

    def __post_init__(self) -> None:
        if not all(map(lt, self.model_ids, self.model_ids[1:])):
            raise ValueError("model ids must ascend")
        if not self.arrays:
            raise ValueError("a segment needs an array")
        if len(self.fingerprints) not in (0, len(self.model_ids)):
            raise ValueError("each model needs one fingerprint")
        for name, array in self.arrays.items():
            is_shaped = array.shape[0] == len(self.model_ids) and len(array.shape) == 2 + name.endswith("logits")
            if not is_shaped or not array.is_consistent():
                raise ValueError(f"the shape, chunks and shards of {name} disagree")

    @property
    def folder(self) -> str:
        return segment_folder(self.id)

    @property
    def n_bytes(self) -> int:
        return sum([shard.size for array in self.arrays.values() for shard in array.shards])

    @property
    def is_sealed(self) -> bool:
        return all(array.seals for array in self.arrays.values())

    @property
    def is_small(self) -> bool:
        """Whether reading gains from merging it: its chunks lack rows, or it is a short read even whole."""
        return self.n_bytes < (24 if len(self.model_ids) < 25 else 2) * limits.MIB

    def shard_path(self, name: str, shard: int) -> str:
        return f"{self.folder}/{name}/{self.arrays[name].shard_key(shard)}"


class Reservation(OfEnsemble, frozen=True):
    """A claim that an ensemble's model ids below `next_id` belong to the source, ingested or not."""

    next_id: Index


class Removal(OfEnsemble, frozen=True):
    """The version in which a method was last removed, renamed or replaced. None stands for any forget set or epoch."""

    version: Count

    def covers(self, key: EnsembleKey) -> bool:
        """Whether new models for that ensemble are affected. Those with no epoch may be meant for any."""
        is_epoch = None in (self.epoch, key.epoch) or self.epoch == key.epoch
        return is_epoch and self.forget_set in (None, key.forget_set) and bool(spellings_of(key.method, [self.method]))


class ForgetSet(Record, frozen=True):
    number: Count
    size: Count
    origin: Origin
    description: Description | None = None


class Tokenizer(Record, frozen=True):
    """What tells the tokenizer of a store of texts from another."""

    name: ShortText
    size: Count
    special_ids: tuple[Index, ...]
    digest: Sha256  # of the other tokens, in the order of their ids


class Dataset(Record, frozen=True):
    name: ShortText
    n_train: Count
    n_val: Index
    n_classes: Annotated[int, Meta(ge=1, le=limits.MAX_CLASSES)] | None = None
    n_labelled: Index = 0
    class_names: tuple[ShortText, ...] = ()
    architecture: ShortText | None = None
    recipe: dict[str, Any] | None = None
    description: Description | None = None
    n_sequences: Index = 0
    annotations: dict[ShortText, ShortText] = msgspec.field(default_factory=dict)  # each column's Arrow type
    tokenizer: Tokenizer | None = None

    @property
    def n_samples(self) -> int:
        return self.n_train + self.n_val

    @property
    def spans(self) -> dict[str, range]:
        """The ids of each set of samples that depends on no forget set."""
        return {"all": range(self.n_samples), "train": range(self.n_train), "val": range(self.n_train, self.n_samples)}

    @property
    def has_texts(self) -> bool:
        """Whether it was created from texts, and so has each token's id and words among its annotations."""
        return self.tokenizer is not None and "context_ids" in self.annotations

    @property
    def splits(self) -> tuple[str, ...]:
        return SPLITS if self.n_val else SPLITS[:2]


class Model(OfEnsemble, frozen=True):
    """A row of the `models` table, kept in the log until enough have come to write that table again."""

    model_id: Index
    origin: Origin
    recipe: str | None = None
    seed: Int64 | None = None
    cost: float | None = None
    seconds: float | None = None
    accuracy: float | None = None
    device: str | None = None
    versions: str | None = None
    checkpoint: str | None = None
    checkpoint_size: Int64 | None = None
    checkpoint_sha256: str | None = None
    parent: str | None = None
    created: str | None = None
    fingerprint: str | None = None
    cost_basis: str | None = None


class Changes(Record, frozen=True):
    """Records to drop, by kind and name, and then records to add or to put in the place of their namesakes."""

    dataset: Dataset | None = None
    tables: dict[str, TableFile] = msgspec.field(default_factory=dict)
    forget_sets: tuple[ForgetSet, ...] = ()
    reservations: tuple[Reservation, ...] = ()
    segments: tuple[Segment, ...] = ()
    models: tuple[Model, ...] = ()
    removals: tuple[Removal, ...] = ()
    dropped: dict[str, tuple[str, ...]] = msgspec.field(default_factory=dict)


class Page(Record, frozen=True):
    """A file of `Changes` that many versions share."""

    id: Id
    content: Content
    n_bytes: Annotated[int, Meta(ge=1, le=limits.MAX_MANIFEST_BYTES)]  # unpacked

    @property
    def path(self) -> str:
        return f"pages/{self.id}.json.gz"

    @property
    def spare_path(self) -> str:
        return f"pages/{self.id}.spare.gz"


class LogEntry(Changes, frozen=True, kw_only=True):
    """A file of the log. Its version is its pages, oldest first, and then its own changes. Format 1 has no pages."""

    format: int
    version: Index = 0
    commit: str = ""  # random, so that a writer whose reply was lost can recognise its own entry
    created: str = ""
    operation: str = ""
    last_prune: Index = 0
    next_forget_set: Count = 1
    pages: Annotated[tuple[Page, ...], Meta(max_length=64)] = ()
    tags: dict[ShortText, Count] = msgspec.field(default_factory=dict)
    first_kept: Count = 1
    spared: tuple[Count, ...] = ()


class Tombstone(Record, frozen=True):
    """The entry that replaces a pruned version's, so that a slow writer cannot commit into the gap."""

    format: int
    version: Index
    commit: str
    pruned: Literal[True]


class Manifest(Record, frozen=True):
    dataset: Dataset
    tables: dict[str, TableFile] = msgspec.field(default_factory=dict)
    forget_sets: tuple[ForgetSet, ...] = ()
    reservations: tuple[Reservation, ...] = ()
    ensembles: dict[EnsembleKey, tuple[Segment, ...]] = msgspec.field(default_factory=dict)
    models: tuple[Model, ...] = ()  # the rows that the `models` table lacks
    removals: tuple[Removal, ...] = ()
    tags: dict[str, int] = msgspec.field(default_factory=dict)  # the version that each names
    first_kept: Count = 1  # prunes have given up the versions before it, though they may still be at work on them
    spared: tuple[int, ...] = ()  # the exceptions, which had a tag at the last prune
    last_prune: Index = 0  # its version: what a writer wrote before it, and did not commit, may be gone
    next_forget_set: Count = 1
    entry: LogEntry = LogEntry(format=FORMAT)  # that it was read from or, in a transaction, that it follows
    pages: dict[Page, Changes] = msgspec.field(default_factory=dict)  # those of `entry`, which the next mostly shares

    @property
    def version(self) -> int:
        return self.entry.version

    @property
    def commit(self) -> str:
        return self.entry.commit

    @property
    def segments(self) -> tuple[Segment, ...]:
        return tuple(chain.from_iterable(self.ensembles.values()))

    def changed_since(self, old: "Manifest") -> list[EnsembleKey]:
        """The ensembles that are new, gone, or have other segments."""
        before, after = old.ensembles, self.ensembles
        return [key for key in after | before if before.get(key) is not after.get(key)]

    def keeps(self, version: int) -> bool:
        """Whether no prune has given that version up."""
        return version >= self.first_kept or version in self.spared


def new_id() -> str:
    return os.urandom(8).hex()


def new_file_id() -> str:
    return _as_id(os.urandom(9).hex())


def segment_folder(segment_id: str) -> str:
    return f"segments/{segment_id}.zarr"


def derived_id(*facts: object) -> str:
    """An id that is the same for the same facts, so that a job can find the files of its earlier run."""
    return _as_id(hashlib.sha256(repr(facts).encode(errors="replace")).hexdigest())


def _as_id(digits: str) -> str:
    return f"{digits[:2]}/{digits[2:18]}"


def forget_set_table(number: int) -> str:
    """The name of a set's own table. A set without one is in `forget_sets`."""
    return f"forget_set/{number}"


def shared_forget_sets(manifest: Manifest) -> list[ForgetSet]:
    return [record for record in manifest.forget_sets if forget_set_table(record.number) not in manifest.tables]


def model_ids_in(segments: Iterable[Segment]) -> set[int]:
    return {model_id for segment in segments for model_id in segment.model_ids}


def held_models(manifest: Manifest) -> set[tuple[EnsembleKey, int]]:
    """The ensemble and the id of each model that a segment holds."""
    return {(key, model_id) for key, segments in manifest.ensembles.items() for model_id in model_ids_in(segments)}


def most_model_rows(manifest: Manifest) -> int:
    """The most rows that the `models` table may have, counting those of models since removed."""
    return 2 * sum(len(segment.model_ids) for segment in manifest.segments) + SPARE_MODEL_ROWS


def check_manifest(manifest: Manifest, keys: Iterable[EnsembleKey]) -> None:
    """Raise ValueError if the manifest contradicts itself. Of its ensembles, only the given ones are checked."""
    dataset, tables = manifest.dataset, manifest.tables
    if dataset.n_samples > limits.MAX_SAMPLES:
        raise ValueError(f"{dataset.n_samples:,} samples are past the limit of {limits.MAX_SAMPLES:,}")
    sizes = {record.number: record.size for record in manifest.forget_sets}
    if len(sizes) < len(manifest.forget_sets) or max(sizes.values(), default=0) >= dataset.n_train:
        raise ValueError("a forget set is listed twice, or leaves nothing to retain")
    if max(sizes, default=0) >= manifest.next_forget_set:
        raise ValueError("the next forget set's number is taken")
    if "forget_sets" not in tables and shared_forget_sets(manifest):
        raise ValueError("it has no forget_sets table")
    if "models" not in tables and manifest.ensembles and not manifest.models:
        raise ValueError("it has no models table")
    if "models" in tables and (tables["models"].n_rows or 0) > most_model_rows(manifest):
        raise ValueError("its models table has too many rows")
    for segments in filter(None, map(manifest.ensembles.get, keys)):
        _check_ensemble(segments, dataset, sizes)


def _check_ensemble(segments: Sequence[Segment], dataset: Dataset, forget_sizes: dict[int, int]) -> None:
    first = segments[0]
    has_its_set = first.forget_set is None if first.method == PRETRAIN else first.forget_set in forget_sizes
    if not has_its_set:
        raise ValueError(f"{first.key} has no forget set that fits it")
    n_samples = dataset.n_samples
    classes = ((), (dataset.n_classes,))
    held: dict[tuple[int, str], list[int]] = {}
    for segment in segments:
        for name, array in segment.arrays.items():
            number = parse_array_name(name)[1]
            shape = array.shape
            fits = shape[1] == forget_sizes.get(number) if number else segment.first_sample + shape[1] <= n_samples
            if not fits or shape[2:] not in classes:
                raise ValueError(f"{name} of {segment.key} has the shape {shape}, which does not fit the dataset")
            held.setdefault((segment.first_sample, name), []).extend(segment.model_ids)
    for models in held.values():
        if len(set(models)) < len(models):
            raise ValueError("two segments hold the same model")
