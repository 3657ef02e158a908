"""The store that `train` writes to: starting a new one, and settling the recipe in one that exists."""

import json
from typing import NamedTuple

from msgspec.structs import replace

from easydub_store._base.errors import StoreError
from easydub_store._base.notices import warn
from easydub_store.storage.backends import Location
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.keys import ORACLE, PRETRAIN
from easydub_store.storage.manifest import Dataset
from easydub_store.storage.snapshot import Snapshot
from easydub_store.train.cifar import CLASS_NAMES, load_images
from easydub_store.train.recipe import Recipe
from easydub_store.write.draft import Draft
from easydub_store.write.staging import Staging


class Design(NamedTuple):
    """What a user may set for a new benchmark. None leaves it to the store, or to the published recipe."""

    width: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    n_train: int | None = None
    n_val: int | None = None

    def applied_to(self, recipe: Recipe) -> Recipe:
        return recipe.changed(width=self.width, epochs=self.epochs, batch_size=self.batch_size)


def open_or_start(backend: Backend, forget_set: int | None, design: Design, data: Location | None) -> Snapshot:
    while (snapshot := Snapshot.open_for_writing(backend)) is None:  # several jobs may start it at once
        if forget_set is not None:
            raise StoreError(
                f"{backend.where()} is new and has no forget sets. "
                "Begin with `forget_set=None`, then `add_forget_set()`."
            )
        recipe, images = design.applied_to(Recipe()), load_images(data)
        chosen = images.first(design.n_train, design.n_val)
        dataset = Dataset("images", chosen.n_train, chosen.n_val, architecture=recipe.architecture, recipe=recipe.facts)
        if images.is_in_original_order:
            dataset = replace(dataset, name="cifar10", n_classes=len(CLASS_NAMES), class_names=CLASS_NAMES)
        else:
            dataset = replace(dataset, n_classes=max(2, int(images.labels.max()) + 1))
            warn(f"{images.where} is not CIFAR-10 in its original order, so published forget sets do not apply to it.")
        staging, draft = Staging(backend, None, "train"), Draft.of_new_store(backend, dataset)
        staging.begin()
        draft.set_labels(chosen.labels)
        draft.commit("train")
        staging.end()
    for option in ("n_train", "n_val"):
        asked, held = getattr(design, option), getattr(snapshot.dataset, option)
        if asked not in (None, held):
            raise StoreError(
                f"`{option}=` is {asked:,}, but {snapshot.where} has {held:,}. Leave it out, or start a new store."
            )
    return snapshot


def store_recipe(snapshot: Snapshot) -> Recipe | None:
    """The benchmark's recipe; or, where an ingested tree came with none, that of the models last trained into it."""
    trained = [
        row for row in snapshot.models.values() if row["origin"] == "trained" and row["method"] in (PRETRAIN, ORACLE)
    ]
    facts = snapshot.dataset.recipe or (json.loads(trained[-1]["recipe"]) if trained else None)
    return Recipe.of(facts) if facts else None


def settle_recipe(snapshot: Snapshot, forget_set: int | None, design: Design, mix_recipes: bool) -> Recipe:
    known = store_recipe(snapshot)
    recipe = design.applied_to(known or Recipe())
    method = PRETRAIN if forget_set is None else ORACLE
    family = [row for row in snapshot.models.values() if (row["method"], row["forget_set"]) == (method, forget_set)]
    others = {Recipe.of(json.loads(row["recipe"])) if row["recipe"] else None for row in family} | ({known} - {None})
    if others := others - {recipe}:
        differences = "; ".join(sorted(_difference(other, recipe) for other in others))
        if not mix_recipes:
            raise StoreError(
                f"{snapshot.where} has models of another recipe ({differences}), and mixing them would distort every "
                "score. Leave out the recipe's options, start a new store, or insist with `mix_recipes=True`."
            )
        warn(f"Mixing recipes in {snapshot.where}: {differences}.")
    elif known is None and snapshot.families():
        warn(f"{snapshot.where} does not record how its models were trained. The new ones follow {recipe.text}.")
    return recipe


def _difference(held: Recipe | None, asked: Recipe) -> str:
    if held is None:
        return "theirs is not recorded"
    return ", ".join(
        f"{name} {value}, not {asked.facts[name]}" for name, value in held.facts.items() if value != asked.facts[name]
    )
