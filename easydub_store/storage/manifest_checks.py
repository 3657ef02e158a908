"""What a manifest says of its tables, and the checks by which one that contradicts itself is refused."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from easydub_store._base.limits import MAX_SAMPLES
from easydub_store.storage.keys import PRETRAIN, parse_array_name
from easydub_store.storage.manifest import Dataset, ForgetSet, Manifest, Segment

SPARE_MODEL_ROWS = 64

_parse_array_name = lru_cache(maxsize=256)(parse_array_name)


def forget_set_table(number: int) -> str:
    """The name of a set's own table. A set without one is in `forget_sets`."""
    return f"forget_set/{number}"


def shared_forget_sets(manifest: Manifest) -> list[ForgetSet]:
    return [record for record in manifest.forget_sets if forget_set_table(record.number) not in manifest.tables]


def held_models(manifest: Manifest) -> set[tuple[str, int | None, int | None, int]]:
    """Each one's method, forget set, epoch and id."""
    ensembles = manifest.ensembles.segments.items()
    return {(*key, model) for key, segments in ensembles for segment in segments for model in segment.model_ids}


def most_model_rows(manifest: Manifest) -> int:
    """That the `models` table may have, counting those of models since removed."""
    return 2 * manifest.ensembles.n_rows + SPARE_MODEL_ROWS


def check_manifest(manifest: Manifest, ensembles: Iterable[Sequence[Segment]]) -> None:
    """`ensembles` are those of its ensembles that have not been checked before. A fault is a ValueError."""
    dataset, tables = manifest.dataset, manifest.tables
    if dataset.n_samples > MAX_SAMPLES:
        raise ValueError(f"{dataset.n_samples:,} samples are past the limit of {MAX_SAMPLES:,}")
    sizes = {record.number: record.size for record in manifest.forget_sets}
    if len(sizes) < len(manifest.forget_sets) or max(sizes.values(), default=0) >= dataset.n_train:
        raise ValueError("a forget set is listed twice, or leaves nothing to retain")
    if max(sizes, default=0) >= manifest.next_forget_set:
        raise ValueError("the next forget set's number is taken")
    if "forget_sets" not in tables and shared_forget_sets(manifest):
        raise ValueError("it has no forget_sets table")
    if "models" not in tables and manifest.ensembles.n_rows and not manifest.models:
        raise ValueError("it has no models table")
    if "models" in tables and (tables["models"].n_rows or 0) > most_model_rows(manifest):
        raise ValueError("its models table has too many rows")
    for segments in ensembles:
        _check_ensemble(segments, dataset, sizes)


def _check_ensemble(segments: Sequence[Segment], dataset: Dataset, forget_sizes: dict[int, int]) -> None:
    first = segments[0]
    if first.forget_set not in ((None,) if first.method == PRETRAIN else forget_sizes):
        raise ValueError(f"{first.key} has no forget set that fits it")
    n_samples, classes = dataset.n_samples, ((), (dataset.n_classes,))
    held: dict[tuple[int, str], list[int]] = {}
    for segment in segments:
        for name, array in segment.arrays.items():
            number, shape = _parse_array_name(name)[1], array.shape
            fits = shape[1] == forget_sizes.get(number) if number else segment.first_sample + shape[1] <= n_samples
            if not fits or shape[2:] not in classes:
                raise ValueError(f"{name} of {segment.key} has the shape {shape}, which does not fit the dataset")
            held.setdefault((segment.first_sample, name), []).extend(segment.model_ids)
    for models in held.values():
        if len(set(models)) < len(models):
            raise ValueError("two segments hold the same model")
