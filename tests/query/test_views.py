import pickle
import tracemalloc

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from trees import SyntheticTree

from easydub_store import StoreError, View, build_store, create_store, open_store
from easydub_store.query import views


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("views")
    tree = SyntheticTree(root / "tree", n_models=4, sizes=(4,))
    return build_store(tree.root, root / "store", logits=True), tree


POSITION = st.integers(-5, 4)
PART = st.one_of(
    POSITION,
    st.slices(4),
    st.lists(st.integers(-4, 3), max_size=3),
    arrays(bool, 4),
    st.sampled_from([..., None, True, np.int32(1), np.array([[0], [2]]), np.eye(4, dtype=bool), range(2), 1.5]),
)


@settings(max_examples=500)
@given(
    st.sampled_from(["margins", "logits"]),
    st.sampled_from(["forget", "retain"]),
    st.lists(PART | st.lists(PART, max_size=4).map(tuple), min_size=1, max_size=2),
)
def test_indexing_is_numpys(pair, quantity, split, indices):
    store, tree = pair
    ids = tree.forget[1] if split == "forget" else np.delete(np.arange(60), tree.forget[1])[50:5:-12]
    view, array = getattr(store, quantity)("oracle", 1, split), getattr(tree, quantity)[1][:, ids]
    view = view if split == "forget" else view[:, 50:5:-12]
    for index in indices:
        try:
            array = array[index]
        except IndexError:
            with pytest.raises(IndexError):
                view[index]
            return
        view = view[index]
        assert view.shape == array.shape
        np.testing.assert_array_equal(np.asarray(view), array, strict=True)


def test_narrowing_reads_nothing_and_keeps_ids(full_path, counter):
    view = open_store(counter.url(full_path)).margins("oracle", forget_set=2, split="val")[:100, [3, -1]][::-50]
    assert isinstance(view, View)
    assert (view.model_ids.tolist(), view.sample_ids.tolist()) == ([99, 49], [50_003, 59_999])
    assert "2 models × 2 samples" in repr(view)
    assert "50003" in view._repr_html_()
    assert counter.n_bytes("segments") == 0
    np.asarray(view)
    assert counter.n_bytes("segments") == 4 * 100_008


def test_selection_by_id(pair):
    store, tree = pair
    view = store.margins("oracle", 1, "val")
    np.testing.assert_array_equal(view.sel(model_id=[3, 0], sample_id=[74, 60]), tree.margins[1][[3, 0]][:, [74, 60]])
    assert view.sel(model_id=2, sample_id=61) == tree.margins[1][2, 61]
    with pytest.raises(StoreError, match="val split has no sample_id 3"):
        view.sel(sample_id=[3, 60])


def test_selection_by_id_after_a_slice_finds_only_what_the_slice_kept(pair):
    store, tree = pair
    view, kept = store.margins("oracle", 1, "retain")[0, 40:3:-3], np.delete(np.arange(60), tree.forget[1])[40:3:-3]
    np.testing.assert_array_equal(view.sel(sample_id=kept[::-1]), tree.margins[1][0, kept[::-1]])
    for sample_id in np.setdiff1d(np.arange(-1, 77), kept):
        with pytest.raises(StoreError, match="has no sample_id"):
            view.sel(sample_id=sample_id)


@pytest.mark.slow
def test_a_view_of_many_samples_holds_nothing_for_each(path, monkeypatch):
    n_samples = 3_000_000
    margins = np.linspace(-5, 5, n_samples, dtype=np.float32)
    store = create_store(path, n_train=n_samples - 10, n_val=10)
    store.add(margins, "pretrain")
    store.add_forget_set([5, 1_000_000])
    monkeypatch.setattr(views, "_SAMPLES_PER_READ", 2**14)
    tracemalloc.start()
    view = store.margins("pretrain", 1, "retain")
    found = [view[0, -1], view.sel(model_id=0, sample_id=1_000_001), *view[[0, 0], [5, 2_000_000]]]
    n_rows = sum(map(len, view.to_batches()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == margins[[n_samples - 11, 1_000_001, 6, 2_000_002]].tolist()
    assert n_rows == n_samples - 12
    assert peak < margins.nbytes / 2
    np.testing.assert_array_equal(view[0, ::-7], np.delete(margins[:-10], [5, 1_000_000])[::-7])


def test_arrow_pandas_and_polars_get_one_row_for_each_value(pair):
    store, tree = pair
    view = store.margins("pretrain", 1, "retain")
    for frame in (view.to_arrow().to_pandas(), pl.DataFrame(view)):
        assert len(frame) == 4 * 56
        np.testing.assert_array_equal(frame["margin"], tree.margins[None][frame["model_id"], frame["sample_id"]])
    logits = store.logits("oracle", 1)[1:, 5].to_arrow()
    np.testing.assert_array_equal(logits["logits"].to_pylist(), tree.logits[1][1:, 5])


def test_torch_gets_a_tensor(pair):
    torch = pytest.importorskip("torch")
    assert torch.equal(pair[0].logits("oracle", 1).to_torch(), torch.from_numpy(pair[1].logits[1]))


def test_batches_are_read_as_they_are_consumed(full_path, counter):
    batches = open_store(counter.url(full_path)).margins("pretrain").to_batches(max_rows=70_000)
    assert len(next(batches)) == 70_000
    assert counter.n_bytes("segments") == 60 * 100_008
    assert 70_000 + sum(map(len, batches)) == 12_000_000


def test_a_view_travels_to_another_process(pair):
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(pair[0].margins("pretrain")[1])), pair[1].margins[None][1])


def test_a_store_and_scores_show_in_a_notebook(pair):
    assert "<td" in pair[0]._repr_html_()
    assert "floor_p95" in pair[0].klom()._repr_html_()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: store.margins("oracle"), "needs a forget set"),
        (lambda store: store.margins("pretrain", split="retain"), "needs a forget set"),
        (lambda store: store.margins("ascent", 1), "forget sets: 2"),
        (lambda store: store.logits("ascent", 2), "logits=True"),
    ],
)
def test_a_view_that_cannot_be_is_explained(methods_path, call, message):
    with pytest.raises(StoreError, match=message):
        call(open_store(methods_path))
