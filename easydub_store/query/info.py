"""What a store holds, from its manifest alone, and the models that wait for it on this machine."""

from typing import Any

from easydub_store._base import arrow, display
from easydub_store._base.arrow import pa
from easydub_store._base.messages import logger, plural, some
from easydub_store.query.batches import schema_of
from easydub_store.query.pairs import origins_of
from easydub_store.storage.cache import cache_folder
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import EnsembleKey
from easydub_store.storage.selection import Side
from easydub_store.storage.snapshot import Snapshot

COLUMNS = (*EnsembleKey._fields, "n_models", "n_with_logits", "n_samples", "n_forget", "origin")
_SHOWN = [name for name in COLUMNS if name != "n_samples"]


def info(catalog: Catalog) -> "pa.Table":
    """Return a row for each ensemble, after a note of any models that are on this machine and not in the store."""
    catalog.advise()
    for line in _uncommitted(catalog):
        logger.warning(line)
    return ensembles_table(catalog)


def ensembles_table(catalog: Catalog) -> "pa.Table":
    rows = [ensemble_row(catalog, key) | {"version": catalog.version} for key in catalog.ensembles()]
    return arrow.from_rows(rows, schema_of(*COLUMNS, "version"))


def ensemble_row(catalog: Catalog, key: EnsembleKey) -> dict[str, Any]:
    models = Side(key, catalog.model_ids(key))
    return key._asdict() | {
        "n_models": models.size,
        "n_with_logits": len(catalog.model_ids(key, "logits")),
        "n_samples": catalog.n_held(key),
        "n_forget": key.forget_set and catalog.forget_set_size(key.forget_set),
        "origin": ", ".join(origins_of(catalog, models)),
    }


def as_text(catalog: Catalog) -> str:
    """Return what a printed Store shows. It needs no Arrow, whose import would take longer than all the rest."""
    lines = _describe(catalog)
    rows = [ensemble_row(catalog, key) for key in catalog.ensembles()]
    table = display.in_columns(_SHOWN, [[row[name] for name in _SHOWN] for row in rows])
    return f"{lines}\n\n{table}".rstrip()


def as_html(catalog: Catalog) -> str:
    return display.as_html(caption=_describe(catalog), table=ensembles_table(catalog).select(_SHOWN))


def _describe(catalog: Catalog) -> str:
    catalog.advise()
    dataset = catalog.dataset
    facts = [f"{dataset.n_train:,} training and {plural(dataset.n_val, 'validation sample')}"]
    if dataset.n_classes:
        facts.append(f"{dataset.n_classes:,} classes")
    if dataset.n_sequences:
        facts.append(plural(dataset.n_sequences, "sequence"))
    if dataset.tokenizer:
        facts.append(f"tokenised by {dataset.tokenizer.name}")
    elif not catalog.is_raw_tree:
        is_labelled = dataset.n_labelled == dataset.n_samples
        facts.append("all labelled" if is_labelled else f"{dataset.n_labelled:,} labelled")
    lines = [
        f"{catalog.where}, " + ("a raw tree" if catalog.is_raw_tree else f"version {catalog.version}"),
        f"{dataset.name}: {', '.join(facts)}. Forget sets: {some(catalog.forget_set_numbers(), 20)}.",
    ]
    if dataset.description:
        lines.append(dataset.description)
    if dataset.annotations:
        lines.append(f"Annotations: {some(dataset.annotations, 20)}.")
    if isinstance(catalog, Snapshot):
        tags = [f"{name} (version {version})" for name, version in catalog.manifest.tags.items()]
        if tags:
            lines.append(f"Tags: {some(tags, 20)}.")
        lines += [*catalog.missing(), *_uncommitted(catalog)]
    return "\n".join(lines)


def _uncommitted(catalog: Catalog) -> list[str]:
    """Return a sentence for each folder of models that were kept or set aside for this store."""
    if not isinstance(catalog, Snapshot) or not any(cache_folder().glob("spool/*/store.json")):  # saves the import
        return []
    from easydub_store.write.spool_files import describe_kept

    return describe_kept(catalog)
