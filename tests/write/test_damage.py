"""A flipped bit, a cut and a deletion in each kind of file: what readers, `verify` and a repair make of them."""

import re
import shutil

import numpy as np
import pytest
from holdings import cut, delete, flip, holdings
from trees import SyntheticTree, contents, synthetic_images

from easydub_store import StoreError, StoreWarning, build_store, create_store, open_store, train_models
from easydub_store.storage import shards, tables
from easydub_store.storage.backends import open_backend
from easydub_store.write import repair

DAMAGES = {"flip": flip, "flip at the end": lambda file: flip(file, 1), "cut": cut, "delete": delete}
SEGMENT_FILES = ["zarr.json", "margins/zarr.json", "model_id/c.0", "forget_1_sample_id/c.0"]
SHARDS = ["margins/c.0.0", "logits/c.0.0.0", "forget_1_margins/c.0.0"]
TABLES = ["samples", "forget_sets", "models"]
KINDS = ["manifest", "old manifest", "latest.json", "spare.json", "checkpoint", *TABLES, *SEGMENT_FILES, *SHARDS]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A store with every kind of file, beside its tree."""
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("whole")
    tree = SyntheticTree(folder / "tree")
    build_store(tree.root, folder / "store", logits=True).add(tree.margins[2] + 1, "mine", 2)
    data = synthetic_images(folder / "images", tree.labels, tree.n_train)
    with pytest.warns(StoreWarning, match="Mixing recipes"):
        train_models(folder / "store", 2, 1, seed=0, data=data, device="cpu", width=2, epochs=1, mix_recipes=True)
    return folder


def file_of(path, kind):
    manifest = open_store(path)._catalog.manifest
    oracles = next(segment for segment in manifest.segments if segment.key[:2] == ("oracle", 1))
    names = {"manifest": f"log/{manifest.version:08d}.json", "old manifest": "log/00000001.json"}
    names |= {name: table.path for name, table in manifest.tables.items()}
    names |= {name: f"{oracles.folder}/{name}" for name in SEGMENT_FILES + SHARDS}
    return next(path.glob("checkpoints/*/*")) if kind == "checkpoint" else path / names.get(kind, kind)


def questions(run, path):
    """Each is asked of a freshly opened store."""
    yield lambda: holdings(open_store(path))
    yield lambda: open_store(path).klom("all").summary
    yield lambda: open_store(path, 1).klom().summary
    query = "SELECT method, label, sum(margin::DECIMAL(18, 6)) FROM margins JOIN samples USING (sample_id)"

    def ask():
        result = run.run("sql", path, f"{query} GROUP BY ALL ORDER BY ALL")
        if result.exit_code:
            raise StoreError(result.stderr)
        return result.stdout

    yield ask


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("kind", KINDS)
def test_damage_is_named_or_harmless_and_a_copy_repairs_it(run, whole, path, kind, damage):
    file = file_of(shutil.copytree(whole / "store", path), kind)
    answers = [ask() for ask in questions(run, path)]
    DAMAGES[damage](file)

    for ask, answer in zip(questions(run, path), answers, strict=True):
        try:
            assert ask() == answer
        except StoreError as error:
            assert str(file) in str(error)

    checked, is_optional = run.run("verify", path), kind in ("latest.json", "spare.json")
    assert checked.exit_code == (0 if is_optional or kind == "old manifest" else 1)
    assert str(file) in checked.stderr or is_optional
    if not is_optional and kind != "old manifest":
        assert "Repaired 1 file" in run("copy", whole / "store", path).stderr
        assert contents(path) == contents(whole / "store")


@pytest.mark.parametrize("kind", ["manifest", *TABLES, *SEGMENT_FILES, *SHARDS])
def test_an_ingest_repairs_a_store_byte_for_byte(run, store, tree, path, kind):
    before = contents(path)
    flip(file_of(path, kind))
    assert "Repaired 1 file" in run("ingest", tree.root, path, "--logits").stderr
    assert contents(path) == before


def test_a_store_that_lost_everything_but_its_manifest_is_repaired_anywhere(run, writable, store, tree, path):
    url = writable.new_url()
    run("ingest", tree.root, url, "--logits")
    open_store(url).klom()  # what the cache then holds must not hide the loss
    backend = open_backend(url, cache=False)
    backend.begin_writing(is_append=True)
    backend.delete(lost := [*backend.walk("segments"), *backend.walk("tables")])
    backend.flush()
    report = run.error("verify", url)
    assert all(name in report for name in lost if re.search(r"parquet|\.zarr/zarr.json|c\.0\.0", name))
    assert f"Repaired {len(lost)} files" in run("ingest", tree.root, url, "--logits").stderr
    assert holdings(open_store(url, cache=False)) == holdings(store)
    run("verify", url, "--against", tree.root)


def test_verify_names_every_damaged_file_and_only_the_models_that_are_hit(run, tmp_path, path, monkeypatch):
    monkeypatch.setattr(shards, "_MARGIN_CHUNK", (4, 1000))
    build_store(SyntheticTree(tmp_path / "tree", n_models=12).root, path)
    flipped, gone = file_of(path, "margins/c.0.0"), file_of(path, "forget_1_margins/c.0.0")
    flip(flipped)
    delete(gone)
    heading, first, second, advice = run.error("verify", path).splitlines()
    assert heading == f"Error: {path} has 2 faults:"
    lines = {line.split()[0]: line for line in (first, second)}
    assert lines[str(flipped)].endswith("margins of oracle (forget set 1, epoch 7), models 4 to 7.")
    assert re.search("is missing.*models 0 to 11", lines[str(gone)])
    assert "`ingest` or `copy`" in advice


def test_losing_the_latest_manifest_and_the_hint_is_noticed_and_repaired(run, store, tree, path):
    store.add(tree.margins[1] + 1, "mine", 1)
    for name in ("log/00000002.json", "latest.json"):
        delete(path / name)
    assert "log/00000002.json is missing" in run.error("verify", path)
    run("ingest", tree.root, path)
    assert holdings(open_store(path)) == holdings(store)


def test_a_wrong_source_repairs_nothing(run, store, path, tmp_path):
    other = SyntheticTree(tmp_path / "other", seed=1)
    for kind in ("margins/c.0.0", "samples"):
        flip(file := file_of(path, kind))
        before = contents(path)
        assert "cannot be repaired" in run.error("ingest", other.root, path, "--logits")
        assert contents(path) == before
        flip(file)


def test_what_the_source_lacks_stays_damaged_and_is_said_to(run, store, tree, path):
    store.add(tree.margins[1] + 1, "mine", 1)
    mine = path / store._catalog.manifest.segments[-1].shard_path("margins", 0)
    for file in (mine, file_of(path, "margins/c.0.0")):
        flip(file)
    run("ingest", tree.root, path)
    assert re.search(f"1 fault:\n  {mine}.*mine", run.error("verify", path))
    run("remove", path, "--method", "mine")
    assert "older ones are not" in run("verify", path).stderr
    run("compact", path, "--prune", "--keep-days", 0)
    assert run("verify", path).stderr == ""


def test_a_compacted_store_is_repaired_from_its_tree(run, tree, path):
    build_store(tree.root, path, n_models=2)
    build_store(tree.root, path).compact(prune=True, keep_days=0)
    before = contents(path)
    for file in path.glob("segments/*/*/*margins/c.*"):
        cut(file)
    run("ingest", tree.root, path)
    assert contents(path) == before


def test_what_another_release_would_write_differently_goes_into_a_new_version(store, tree, path, monkeypatch):
    expected, as_parquet, metadata_files = holdings(store), tables.as_parquet, repair.metadata_files
    monkeypatch.setattr(tables, "as_parquet", lambda table: as_parquet(table.replace_schema_metadata({"by": "next"})))
    monkeypatch.setattr(repair, "metadata_files", lambda *facts: metadata_files(*facts) | {"zarr.json": b"{}"})
    for file in [file_of(path, kind) for kind in (*TABLES, "zarr.json")]:
        delete(file)
    repaired = build_store(tree.root, path, logits=True)
    assert (repaired.version, holdings(repaired)) == (2, expected)
    with pytest.warns(StoreWarning, match="Version 2 is intact, but older ones are not"):
        repaired.verify()


@pytest.mark.slow
def test_a_lost_models_table_costs_only_the_facts_that_nothing_else_has(whole, path):
    open_store(whole / "store").copy(path)  # in the original, the trained model's facts are still in the log
    delete(file_of(path, "models"))
    with pytest.warns(StoreWarning, match="seed, recipe, cost and checkpoint of") as caught:
        repaired = build_store(whole / "tree", path, logits=True)
    named = sorted(re.search(r"of (.*), models", str(warning.message))[1] for warning in caught)
    assert named == ["mine (forget set 2)", "oracle (forget set 2, epoch 0)"]
    now, before = holdings(repaired), holdings(open_store(whole / "store"))
    assert [row["origin"] for row in before.pop("models") if row not in now["models"]] == ["trained"]
    assert before.items() <= now.items()


def test_against_counts_every_value_of_a_tree_or_a_store(run, store, tree, path, tmp_path):
    n_columns = 3 * tree.n_samples + 2 * (5 + 12)  # the forget columns are also stored apart
    store.copy(tmp_path / "copy")
    for source in (tree.root, tmp_path / "copy"):
        [row] = run.rows("verify", path, "--against", source)
        assert row["n_values_compared"] == tree.n_models * n_columns * (1 + 4)
    assert row["n_files"] == len([*contents(path / "segments"), *contents(path / "tables")])


@pytest.mark.parametrize(
    ("folder", "quantity"),
    [
        ("pretrain/retain", "margins"),
        ("pretrain/forget_2", "margins"),
        ("oracle/forget_1/forget", "margins"),
        ("oracle/forget_2/retain", "margins"),
        ("oracle/forget_2/val", "logits"),
    ],
)
def test_against_finds_one_value_that_is_off_by_one_bit(run, store, tree, path, folder, quantity):
    def nudge(values):
        values[3] = np.nextafter(values[3], np.float32(np.inf))
        return values

    file = tree.edit(folder, 4, nudge, quantity)
    sample = {**tree.folders(None), **tree.folders(1), **tree.folders(2)}[folder][3]
    assert re.search(f"{file} differs .* model 4: sample {sample} ", run.error("verify", path, "--against", tree.root))


def test_against_spells_out_ten_differences_and_names_the_other_models(path, tmp_path):
    margins = np.random.default_rng(0).normal(size=(14, 30))
    for place, shift in ((path, 0), (tmp_path / "other", 1)):
        create_store(place, 20, 10).add(margins + shift, "pretrain")
    with pytest.raises(StoreError, match=r"(?s)model 9: sample 0 .* also differs in pretrain, models 10 to 13\."):
        open_store(path).verify(tmp_path / "other")


def test_a_lost_forget_set_with_no_models_is_given_up_and_the_others_are_repaired(tree, path):
    store = build_store(tree.root, path)
    number = store.add_forget_set([1, 2])
    delete(file_of(path, "forget_sets"))
    with pytest.warns(StoreWarning, match=f"Forget set {number} had no models and no other copy"):
        repaired = build_store(tree.root, path)
    tree.assert_held_by(repaired)
    with pytest.warns(StoreWarning, match="Version 3 is intact, but older ones are not"):
        repaired.verify()


def test_against_says_what_it_could_not_compare(run, tree, path, tmp_path):
    build_store(tree.root, path, n_models=4).add(tree.margins[1] + 1, "mine", 1)
    warned = run("verify", path, "--against", tree.root).stderr
    assert re.search(r"lacks them: mine \(forget set 1\), models 0 to 5", warned)
    assert re.search("that the store lacks: pretrain.*models 4, 5", warned)
    assert "Forget set 1" in run.error("verify", path, "--against", SyntheticTree(tmp_path / "other", seed=1).root)
    assert "neither a store nor a tree" in run.error("verify", path, "--against", tmp_path / "nothing")
    assert "no checksums" in run.error("verify", tree.root)


def test_the_real_data_equals_its_store(mini_files, mini_path):
    [row] = open_store(mini_path).verify(mini_files / "tree").to_pylist()
    files = [file for name in ("margins", "logits") for file in (mini_files / "tree" / name).rglob("*.npy")]
    assert row["n_values_compared"] >= sum(np.load(file).size for file in files)


def test_verify_works_wherever_a_store_can_be_read(run, place, store, tree, path):
    url = place.hold(path)
    result = run("verify", url, "--against", tree.root)
    assert ("are intact" in result.stdout, result.stderr) == (True, "")


@pytest.mark.slow
def test_a_removed_models_checkpoint_is_checked_until_it_is_pruned(run, whole, path):
    checkpoint = file_of(shutil.copytree(whole / "store", path), "checkpoint")
    run("compact", path, "--prune", "--keep-days", 0)
    run("remove", path, "--method", "oracle", "--forget-set", 2, "--epoch", 0)
    flip(checkpoint)
    assert str(checkpoint) in run("verify", path).stderr
    run("compact", path, "--prune")
    assert checkpoint.exists()
    run("compact", path, "--prune", "--keep-days", 0)
    assert not checkpoint.exists()


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("pattern", ["c.0.0", "lists/*/*.json"])
def test_a_raw_trees_damaged_store_in_the_cache_is_made_again(run, tree, cache_home, pattern, damage):
    expected, files = run.rows("klom", tree.root), list(cache_home.rglob(pattern))
    assert files
    for file in files:
        DAMAGES[damage](file)
    assert run.rows("klom", tree.root) == expected
