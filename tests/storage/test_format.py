"""The store on disk, held to zarr, to xarray and to docs/format.md."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xarray
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from trees import SyntheticTree

from easydub_store import build_store, open_store
from easydub_store.storage import shards
from easydub_store.storage.backends import open_backend


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    """Several shards and chunks on each axis, with part of a chunk left over."""
    root = tmp_path_factory.mktemp("ragged")
    tree = SyntheticTree(root / "tree", n_models=59, n_train=2900, n_val=131, sizes=(40,))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "_SHARD_BYTES", 500_000)
        build_store(tree.root, root / "store", logits=True)
    return tree, root / "store"


def test_zarr_and_xarray_open_every_segment_with_its_ids(ragged):
    tree, path = ragged
    segments = list(path.glob("segments/*/*.zarr"))
    assert len(segments) == 2
    for segment in segments:
        assert len(list(segment.glob("margins/c.*"))) > 1
        for consolidated in (True, False):
            group = zarr.open_group(segment, mode="r", use_consolidated=consolidated)
            z = group.attrs["forget_set"]
            np.testing.assert_array_equal(group["margins"][:], tree.margins[z])
            np.testing.assert_array_equal(group["logits"][:], tree.logits[z])
        data = xarray.open_zarr(segment, chunks=None)
        assert data.logits.dims == ("model_id", "sample_id", "class")
        assert data.margins.sel(model_id=58, sample_id=3030) == tree.margins[z][58, 3030]
        np.testing.assert_array_equal(data.forget_1_margins, data.margins.sel(sample_id=data.forget_1_sample_id))


def indices(length):
    spans = st.tuples(st.integers(0, length), st.integers(0, length)).map(lambda ends: np.arange(*sorted(ends)))
    return spans | st.lists(st.integers(0, length - 1), max_size=30).map(lambda ids: np.array(ids, int))


@pytest.mark.slow
@settings(max_examples=60)
@given(st.sampled_from(["margins", "logits"]), indices(59), indices(3031))
def test_the_direct_reader_gives_zarrs_answers(ragged, quantity, models, samples):
    groups = [zarr.open_group(segment, mode="r") for segment in ragged[1].glob("segments/*/*.zarr")]
    [group] = [group for group in groups if group.attrs["method"] == "oracle"]
    view = getattr(open_store(ragged[1]), quantity)("oracle", 1)
    np.testing.assert_array_equal(view[models][:, samples], group[quantity][:][models][:, samples])


def test_a_reader_written_from_the_format_page_gets_the_values(ragged):
    tree, path = ragged
    raw = max(path.glob("log/*.json")).read_bytes()
    manifest = json.loads(raw)
    assert manifest["checksum"] == hashlib.sha256(raw[79:]).hexdigest()
    segment = next(segment for segment in manifest["segments"] if segment["method"] == "pretrain")
    array, row, column = segment["arrays"]["margins"], segment["model_ids"].index(47), 2777
    (height, width), (shard, row) = array["chunk"], divmod(row, array["shard_rows"])
    data = (path / f"segments/{segment['id']}.zarr/margins/c.{shard}.0").read_bytes()
    assert array["shards"][shard] == {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    slot = row // height * -(-array["shape"][1] // width) + column // width
    chunk = np.frombuffer(data, "<f4", height * width, slot * (4 * height * width + 8)).reshape(height, width)
    assert chunk[row % height, column % width] == tree.margins[None][47, 2777]


@pytest.mark.parametrize("hint", [None, b"", b"[]", b'{"version": 1}'])
def test_the_hint_is_only_a_hint(tree, path, hint):
    build_store(tree.root, path, n_models=2)
    build_store(tree.root, path)
    (path / "latest.json").unlink() if hint is None else (path / "latest.json").write_bytes(hint)
    assert open_store(path).version == 2


def test_exactly_one_racing_writer_creates_a_manifest(path):
    for attempt in range(20):
        with ThreadPoolExecutor(8) as pool:
            won = list(pool.map(lambda k, name=f"log/{attempt}": open_backend(path).create(name, bytes([k])), range(8)))
        assert sum(won) == 1
        assert (path / f"log/{attempt}").read_bytes() == bytes([won.index(True)])


def test_racing_ingests_all_land(tree, path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda z: build_store(tree.root, path, forget_set=z), [1, 2, 1, 2]))
    tree.assert_held_by(open_store(path))
    assert open_store(path)._catalog.table("models").num_rows == 18
