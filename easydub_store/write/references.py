"""The rule for pretrain models and oracles: scores use their last epoch, which gives way only to as many models."""

from collections.abc import Iterable, Iterator

from easydub_store._base.messages import StoreError, plural
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import REFERENCES, EnsembleKey


def check_can_join(catalog: Catalog, key: EnsembleKey, n_models: int) -> None:
    """Refuse new pretrain models or oracles early, if a commit of that many would be refused."""
    present = _in_use(catalog, key)
    if present and key.order() > present.order():
        _check_succession(catalog, present, key, n_models)


def check_references(before: Catalog, after: Catalog, touched: Iterable[EnsembleKey]) -> Iterator[str]:
    """Refuse a change whose last epoch of references has too few models, and yield a warning for each that moves."""
    for method_set in sorted({key._replace(epoch=None) for key in touched}, key=EnsembleKey.order):
        old, new = _in_use(before, method_set), _in_use(after, method_set)
        if new is None or new == old:
            continue
        n_models = len(after.model_ids(new))
        epochs = after.epochs(*method_set[:2])
        fullest = max((new._replace(epoch=epoch) for epoch in epochs), key=lambda key: len(after.model_ids(key)))
        if old and old.epoch in epochs:
            _check_succession(after, old, new, n_models)
            yield f"Epoch {new.epoch} is later than {old}, so these models take their place in scores."
        elif old and new.epoch in before.epochs(*method_set[:2]):
            yield f"With {old} gone, scores use the {plural(n_models, 'model')} of {new}."
        elif (n_most := len(after.model_ids(fullest))) > n_models:
            yield (
                f"Scores use the last epoch, {new}, which has {plural(n_models, 'model')} where {fullest} has "
                f"{n_most:,}. If that is not meant, `remove()` the last epoch."
            )


def _in_use(catalog: Catalog, key: EnsembleKey) -> EnsembleKey | None:
    is_reference = key.method in REFERENCES and catalog.epochs(key.method, key.forget_set)
    return catalog.find(key.method, key.forget_set) if is_reference else None


def _check_succession(catalog: Catalog, old: EnsembleKey, new: EnsembleKey, n_models: int) -> None:
    if n_models < (n_old := len(catalog.model_ids(old))):
        raise StoreError(
            f"Scores use the last epoch, so {plural(n_models, 'model')} at epoch {new.epoch} would take the place of "
            f"the {n_old:,} of {old} in {catalog.where}. Nothing was added. Give them another method's name; or, if "
            f"they are meant to take over, bring at least {n_old:,} at once, or `remove()` the others first."
        )
