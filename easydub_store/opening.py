"""The ways to get a Store: open one, start an empty one, ingest a tree, or train models into one."""

import os
from collections.abc import Mapping
from typing import Any

from easydub_store._base.arguments import as_list, check_count
from easydub_store._base.messages import StoreError
from easydub_store.storage.backends import Location, open_backend
from easydub_store.storage.backends.base import Backend
from easydub_store.storage.cache import Cache, size_limit
from easydub_store.storage.files import is_unfinished
from easydub_store.storage.selection import Numbers
from easydub_store.storage.snapshot import Snapshot
from easydub_store.store import Store


def open_store(
    url: Location,
    version: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    cache: bool = True,
    n_oracles: int | str | None = None,
) -> Store:
    """Open a store, or a raw tree, at a path or a URL.

    Args:
        url: A folder, or an `s3://`, `gs://`, `hf://` or `https://` URL.
        version: A version's number or tag; by default the latest.
        storage_options: Options for the file system, such as credentials or an endpoint.
        cache: Whether the disk cache is read and written.
        n_oracles: A number or "all": the default of this Store's scores, SQL's included.

    Returns:
        A Store, which stays at that version whatever others commit.
    """
    backend = open_backend(url, storage_options, cache)
    if snapshot := Snapshot.open(backend, version):
        snapshot.confirm_size()
        return Store(snapshot, n_oracles)

    from easydub_store.sources.tree.catalog import CachedTree
    from easydub_store.sources.tree.listing import Tree

    if tree := Tree.find(backend):
        if version is not None:
            raise StoreError(
                f"{tree.where} is a raw tree, which has no versions. On the Hub, add @revision to its URL."
            )
        return Store(CachedTree(tree, Cache(size_limit() if cache else 0)), n_oracles)
    raise _not_a_store(backend)


def create_store(
    path: Location,
    n_train: int | None = None,
    n_val: int | None = None,
    labels: Any = None,
    class_names: Any = None,
    sequence_lengths: Any = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    texts: Any = None,
    tokenizer: Any = None,
    text_column: str | None = None,
    prompt_column: str | None = None,
    chat_template: bool = False,
    max_length: int | None = None,
    truncate: bool = False,
) -> Store:
    """Start an empty benchmark, to which you add forget sets, pretrain models and oracles.

    Args:
        path: A new or empty folder, or a URL.
        n_train, n_val: The numbers of training and validation samples. `n_val` may be 0.
        labels: Each sample's class, the training set first, as a number from 0 or as one of `class_names`. A list,
            an array, a table or a file; or a pair of them, for the two sets.
        class_names: The names in the order of the network's outputs: a list, a table, a file, or a dict between
            names and numbers.
        sequence_lengths: The number of samples in each sequence, where the samples are tokens.
        storage_options: Credentials and an endpoint for a URL, as fsspec takes them.
        texts: In place of the sizes, a language model's training rows and validation rows, which may be None. Each is
            a file of JSON Lines, Parquet or CSV, a table, a `datasets` Dataset, or a list of dicts or of texts.
        tokenizer: A tokenizer for `texts`, or its name on the Hub, or its folder.
        text_column: The column that is scored; by default "text".
        prompt_column: The column that comes just before it, and is not scored; by default "prompt", if there is one.
        chat_template: Put each prompt and text in the tokenizer's chat template, as a user's turn and the reply.
        max_length: The most tokens in a sequence, with its prompt; by default the tokenizer's limit.
        truncate: Cut the end off a longer one. Otherwise it is an error.

    Returns:
        The new store.
    """
    from easydub_store.sources.texts import TextOptions
    from easydub_store.write.create import create_empty, create_from_texts

    backend = open_backend(path, storage_options)
    sizes = (n_train, n_val, labels, class_names, sequence_lengths)
    options = TextOptions(tokenizer, text_column, prompt_column, chat_template, max_length, truncate)
    if texts is None and options == TextOptions():
        return Store(create_empty(backend, *sizes))
    if any(each is not None for each in sizes):
        raise StoreError("Give either `texts=` and its options, or `n_train=` and `n_val=` with labels and lengths.")
    return Store(create_from_texts(backend, texts, options))


def build_store(
    source: Location,
    store: Location,
    *,
    forget_set: Numbers = None,
    n_models: int | None = None,
    logits: bool = False,
    labels: Any = None,
    layout: str | os.PathLike[str] | None = None,
    dataset: str | None = None,
    skip_incomplete: bool = False,
    scheduler: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    source_options: Mapping[str, Any] | None = None,
) -> Store:
    """Ingest a tree of per-model files. Run again, it resumes, adds only what is new, and repairs damage.

    Args:
        source: The tree's path or URL.
        store: The path or URL of the store, which may be new.
        forget_set: Only these forget sets.
        n_models: Only this many of each ensemble's models, lowest ids first.
        logits: Whether to store logits as well as margins.
        labels: Every sample's class, training set first, as an array or a file. By default they come from the tree.
        layout: A TOML file that says where the tree keeps what, if it is not of a known kind.
        dataset: Which dataset to take, where the tree holds several.
        skip_incomplete: Leave out the models that lack a file. The others keep their ids.
        scheduler: A Dask client or address, whose workers then read and write the models.
        storage_options, source_options: For the file systems of the store and of the tree.

    Returns:
        The store, at its new version.
    """
    from easydub_store.output.card import write_card
    from easydub_store.sources.tree.listing import Tree
    from easydub_store.write.ingest import IngestOptions, ingest

    check_count("n_models", n_models)
    numbers = as_list(forget_set)
    for number in numbers:
        check_count("forget_set", number)
    place = open_backend(source, source_options)
    tree = Tree.find(place, layout, dataset)
    if tree is None:
        if Snapshot.open(place):
            raise StoreError(
                f"{place.where()} is already a store. The source comes first; to duplicate it, use `copy`."
            )
        if not place.can_list:
            raise StoreError(f"{place.where()} cannot be listed, so a tree cannot be read there. Download it first.")
        state = "holds no tree in a known layout" if place.entries("") else "is not a folder with anything in it"
        raise StoreError(
            f"{place.where()} {state}. Name the folder that holds margins/ and forget_sets/, or use `layout=`."
        )
    options = IngestOptions(
        forget_sets=list(map(int, numbers)),
        n_models=n_models,
        logits=logits,
        labels=labels,
        skip_incomplete=skip_incomplete,
        scheduler=scheduler,
    )
    snapshot = ingest(tree, open_backend(store, storage_options), options)
    write_card(snapshot)
    return Store(snapshot)


def train_models(
    store: Location,
    forget_set: int | None,
    n_models: int,
    *,
    seed: int | None = None,
    data: Any = None,
    device: str | None = None,
    width: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    n_train: int | None = None,
    n_val: int | None = None,
    mix_recipes: bool = False,
    precision: str | None = None,
    compile: bool | None = None,
    group: int = 1,
    scheduler: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    network: Any = None,
    recipe: Mapping[str, Any] | None = None,
) -> Store:
    """Train oracles or pretrain models, and append each as it finishes. Seeds that are there already are skipped.

    A store with no models takes its recipe from this call, and later calls take it from the store.

    Args:
        store: The store's path or URL. A new one is made if there is none.
        forget_set: The forget set to leave out, or None for pretrain models.
        n_models, seed: Train the seeds `seed` to `seed + n_models - 1`; by default fresh ones.
        data: (train_set, val_set), a function that returns them or its name, or CIFAR-10's files. By default
            CIFAR-10 is downloaded.
        device: "cpu", "mps", "cuda" or a list such as "cuda:0,cuda:2"; by default the best that there is.
        width, epochs, batch_size: Short for those settings of `recipe`.
        n_train, n_val: Start a new store on only the first so many of CIFAR-10's images.
        mix_recipes: Append even though the recipe differs from the store's.
        precision: "float16" or "float32"; by default float16 only for ResNet9 on CUDA.
        compile: Whether to use `torch.compile`; by default only for ResNet9 on CUDA.
        group: Train so many ResNet9s at once on each device.
        scheduler: A Dask client or address, to train on its workers.
        storage_options: Credentials and endpoints, as `open_store` takes them.
        network: A function that makes your `nn.Module`, or its name as "package.module:function"; by default ResNet9.
        recipe: Changes to the recipe, such as {"optimizer": "adam", "label_smoothing": 0.1}.

    Returns:
        The store, at its latest version.
    """
    from easydub_store.train.loop import Speed
    from easydub_store.train.recipe import RecipeChanges
    from easydub_store.train.setup import Setup
    from easydub_store.train.training import TrainOptions, train

    speed = Speed(precision, compile, group)
    options = TrainOptions(forget_set=forget_set, n_models=n_models, seed=seed, mix_recipes=mix_recipes, speed=speed)
    changes = RecipeChanges(recipe, width=width, epochs=epochs, batch_size=batch_size)
    setup = Setup(network, data, changes, device, scheduler, (n_train, n_val))
    return Store(train(open_backend(store, storage_options), setup, options))


def _not_a_store(backend: Backend) -> StoreError:
    if not backend.can_list:
        return StoreError(
            f"{backend.where()} is not a store: {backend.where('latest.json')} does not exist. Check the URL."
        )
    if is_unfinished(backend):
        return StoreError(f"{backend.where()} was interrupted before its first version. Run the same command again.")
    cause = "it has no manifest in log/" if backend.names("") else "no such folder, or an empty one"
    fix = "Check the path, or make one with `create_store()` or `build_store()`"
    return StoreError(f"{backend.where()} is not a store: {cause}. {fix}.")
