"""The store that `train` writes to: starting one, recording how its models are made, and refusing to mix."""

import json
from typing import Any

from easydub_store._base.errors import StoreError
from easydub_store._base.notices import warn
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import ORACLE, PRETRAIN, EnsembleKey
from easydub_store.storage.manifest import Dataset
from easydub_store.storage.snapshot import Snapshot
from easydub_store.train.data import CifarFiles
from easydub_store.train.recipe import Recipe, has_references, recorded_facts
from easydub_store.train.setup import Setup
from easydub_store.write.draft import Draft
from easydub_store.write.staging import Staging
from easydub_store.write.transaction import update


def start(backend: Backend, setup: Setup) -> Snapshot | None:
    """None if another job started it first."""
    data, facts = setup.data, _facts_of(setup)
    if isinstance(data, CifarFiles) and not data.is_cifar:
        warn(f"{data.where} is not CIFAR-10 in its original order, so published forget sets do not apply to it.")
    dataset = Dataset(data.name, data.n_train, data.n_val, class_names=data.class_names, **facts)
    staging, draft = Staging(backend, None, "train"), Draft.of_new_store(backend, dataset)
    staging.begin()
    draft.set_labels(data.labels)
    started = draft.commit("train")
    staging.end()
    return started


def record(base: Snapshot, setup: Setup) -> Snapshot:
    """In a store with no models yet, such as one from `create_store`. It also gets any labels that it lacks."""
    facts = _facts_of(setup)

    def change(draft: Draft) -> None:
        if has_references(draft.base):  # another job's, since this one looked
            return
        if not draft.dataset.recipe or Recipe.of(draft.dataset.recipe) != setup.recipe:
            draft.describe(**facts)
        if draft.dataset.n_labelled < draft.dataset.n_samples:
            draft.set_labels(setup.data.labels)

    return update(base.backend, "train", change)[0]


def _facts_of(setup: Setup) -> dict[str, Any]:
    setup.check()
    recipe = setup.recipe
    return {"n_classes": setup.n_classes, "architecture": recipe.architecture, "recipe": recipe.facts}


def ensemble_for(base: Snapshot, forget_set: int | None, recipe: Recipe) -> EnsembleKey:
    """Scores use the last epoch, so a later one would put the new models in the place of all that are there."""
    key = EnsembleKey(PRETRAIN if forget_set is None else ORACLE, forget_set, recipe.epochs - 1)
    if not (epochs := base.epochs(key.method, forget_set)):
        return key
    present = key._replace(epoch=epochs[-1])
    if present.epoch is None:
        return present
    if recipe.epochs - 1 > present.epoch:
        raise StoreError(
            f"Models of {recipe.epochs} epochs would take the place of {present} in every score. "
            f"Train for `epochs={present.epoch + 1}`, or start a new store."
        )
    return key


def refuse_to_mix(base: Snapshot, forget_set: int | None, recipe: Recipe) -> None:
    if found := differences(base, forget_set, recipe):
        raise StoreError(
            f"{base.where} has models of another recipe ({found}), and mixing them would distort every score. "
            "Train as they were trained, start a new store, or insist with `mix_recipes=True`."
        )


def differences(base: Snapshot, forget_set: int | None, recipe: Recipe) -> str:
    """From the store's recipe, and from those of the models that the new ones would join."""
    if not has_references(base):
        return ""
    family = (PRETRAIN if forget_set is None else ORACLE, forget_set)
    texts = {row["recipe"] for (key, _), row in base.models.items() if key[:2] == family}
    others = [json.loads(text) for text in texts if text] + ([known] if (known := recorded_facts(base)) else [])
    found = {", ".join(Recipe.of(other).differences(recipe)) for other in others} - {""}
    if None in texts:
        found.add("theirs is not recorded")
    return "; ".join(sorted(found))
