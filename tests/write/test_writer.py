"""`store.writer`: models from a loop, whole or in pieces."""

import threading
import tracemalloc
from itertools import islice

import numpy as np
import pandas as pd
import pytest

from easydub_store import StoreError, StoreWarning, create_store, margins_from_logits, open_store
from easydub_store.write import spool

LENGTHS = [3, 5, 4, 8, 6, 4]  # 20 training and 10 validation tokens


@pytest.fixture
def store(path):
    store = create_store(path, 20, 10, labels=np.arange(30) % 3, sequence_lengths=LENGTHS)
    store.add_forget_set([4, 3, 9])
    return store


@pytest.fixture
def margins():
    return np.random.default_rng(0).normal(size=(250, 30)).astype(np.float32)


def test_models_are_committed_in_batches_and_in_order(store, path, margins, cache_home):
    buffer = np.empty(30, np.float32)
    with store.writer("mine", 1, epoch=4, cost=0.5, params={"lr": 0.1}) as writer:
        for row in margins:
            buffer[:] = row
            writer.append(buffer)
        assert len(open_store(path).margins("mine(lr=0.1)", 1)) == 200
    assert (store.version, writer.model_ids) == (5, list(range(250)))
    np.testing.assert_array_equal(store.margins("mine(lr=0.1)", 1, epoch=4), margins)
    np.testing.assert_array_equal(store.margins("mine(lr=0.1)", 1, "forget"), margins[:, [4, 3, 9]])
    assert store.sql("SELECT DISTINCT origin, cost FROM models").fetchall() == [("added", 0.5)]
    assert [file for file in cache_home.rglob("*") if file.is_file()] == []
    store.verify()


def test_a_slow_loop_commits_every_ten_seconds(store, path, margins, monkeypatch):
    versions = []
    with store.writer("mine", 1) as writer:
        for row, now in zip(margins, [9, 10, 19, 20], strict=False):
            monkeypatch.setattr(spool, "monotonic", lambda now=now: now)
            writer.append(row)
            versions.append(open_store(path).version)
    assert versions == [2, 3, 3, 4]


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_what_was_appended_before_an_exception_is_kept(store, path, margins, kind):
    def loop():
        with store.writer("oracle", 1) as writer:
            writer.append(margins[0])
            writer.append(margins[1])
            raise kind

    with pytest.raises(kind):
        loop()
    np.testing.assert_array_equal(open_store(path).margins("oracle", 1), margins[:2])


def test_logits_and_tensors_are_taken(store):
    torch = pytest.importorskip("torch")
    logits = torch.randn(2, 30, 3, generator=torch.Generator().manual_seed(0), requires_grad=True).bfloat16()
    with store.writer("pretrain") as writer:
        writer.append(logits[0])
        for batch in logits[1].split(7):
            writer.extend(batch)
    expected = logits.detach().float().numpy()
    np.testing.assert_array_equal(store.logits("pretrain"), expected)
    np.testing.assert_allclose(store.margins("pretrain"), margins_from_logits(expected, np.arange(30) % 3), rtol=1e-6)


def test_an_index_or_the_names_of_splits_place_a_models_values(store, margins):
    with store.writer("mine", 1) as writer:
        writer.append(pd.Series(margins[0]).sample(frac=1, random_state=0))
        writer.append({"val": margins[1, 20:], "train": margins[1, :20]})
    np.testing.assert_array_equal(store.margins("mine", 1), margins[:2])


def test_logits_for_other_classes_are_refused_with_the_first_piece(path):
    store = create_store(path, 20, 10, labels=np.arange(30) % 3, class_names=["a", "b", "c"])
    with store.writer("pretrain") as writer, pytest.raises(StoreError, match="logits for 4 classes, not 3"):
        writer.extend(np.ones((5, 4)))


def test_pieces_give_the_same_models_as_whole_rows(store, margins):
    with store.writer("mine", 1) as writer:
        for row in margins[:2]:
            writer.extend(row[:8], [3, 0, 5])
            writer.extend(row[8:8], [0])
            writer.extend(row[8:10])
            writer.extend(row[10:], [2, 8, 6, 4])
    np.testing.assert_array_equal(store.margins("mine", 1), margins[:2])


@pytest.mark.parametrize(
    ("piece", "lengths", "message"),
    [
        (np.ones(12), [8, 4], "Sequence 2 has 4 samples in the store, but 8 here"),
        (np.ones(12), [4, 7], "add up to 11, but the piece has 12"),
        (np.ones(12), [100, -88], "A length is -88"),
        (np.ones(23), None, "23 samples after 8 passes the store's 30"),
        ([0, np.nan], None, "NaN for sample 9"),
        (np.ones((2, 6)), None, "does not go on from the model's earlier pieces"),
    ],
)
def test_a_piece_that_does_not_fit_is_refused_and_so_are_those_after_it(store, margins, piece, lengths, message):
    writer = store.writer("mine", 1)
    writer.append(margins[0])
    writer.extend(margins[1, :8])
    with pytest.raises(StoreError, match=message):
        writer.extend(piece, lengths)
    with pytest.raises(StoreError, match="could land on the wrong samples"):
        writer.extend(margins[1, 8:])
    with pytest.raises(StoreError, match="Model 1 of this writer has only 8 of 30 samples"):
        writer.close()
    np.testing.assert_array_equal(store.margins("mine", 1), margins[:1])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.ones(20), r"shape \(20,\), but one model's margins have shape \(30,\)"),
        (np.ones((4, 30)), "for several models"),
        (np.ones((4, 30, 3)), "are needed"),
        (np.arange(60.0).reshape(30, 2), "2 classes"),
        (np.r_[np.linspace(0.1, 0.9, 29), np.nan], "Model 1 of this writer gives NaN for sample 29"),
        ({"val": np.linspace(0.1, 0.9, 10)}, "one model at a time, on all samples"),
        (np.arange(30), "only whole numbers"),
        (np.where(np.isin(np.arange(30), [3, 4, 9, *range(20, 30)]), 0.5, 0), "only whole numbers.*keep_suspect"),
        (["a"] * 30, "real numbers"),
    ],
)
def test_a_bad_model_is_refused_at_once_and_the_others_stay(store, margins, values, message):
    with store.writer("mine", 1) as writer:
        writer.append(margins[0])
        with pytest.raises(StoreError, match=message):
            writer.append(values)
        writer.append(margins[1][None])
    np.testing.assert_array_equal(store.margins("mine", 1), margins[:2])
    with pytest.raises(StoreError, match="closed"):
        writer.append(margins[2])


def test_a_loop_that_is_run_again_adds_only_its_new_models(store, margins):
    store.add(margins[:2], "mine", 1)
    with pytest.warns(StoreWarning, match="already had 3 models"), store.writer("mine", 1) as writer:
        for row in margins[[1, 2, 0, 2]]:
            writer.append(row)
    assert writer.model_ids == [1, 2, 0, 2]
    np.testing.assert_array_equal(store.margins("mine", 1), margins[:3])


def test_oracles_of_a_later_epoch_gather_until_they_are_enough_to_take_over(store, margins):
    store.add(margins[:101], "oracle", 1, epoch=1)
    with pytest.warns(StoreWarning, match="take their place"), store.writer("oracle", 1, epoch=2) as writer:
        for row in margins[101:203]:
            writer.append(row)
    np.testing.assert_array_equal(store.margins("oracle", 1), margins[101:203])


def test_racing_writers_lose_nothing_and_know_their_ids(store, path, margins):
    ids = {}

    def job(number):
        with open_store(path).writer("mine", 1) as writer:
            for row in margins[3 * number : 3 * number + 3]:
                writer.append(row)
                writer.flush()
        ids[number] = writer.model_ids

    threads = [threading.Thread(target=job, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    stored = np.asarray(open_store(path).margins("mine", 1))
    np.testing.assert_array_equal(stored[ids[0] + ids[1] + ids[2]], margins[:9])


@pytest.mark.parametrize(
    "batch",
    [
        lambda row, ids: pd.DataFrame({"sample_id": ids, "margin": row[ids], "file": "a.png"}),
        lambda row, ids: pd.Series(row[ids], ids),
        lambda row, ids: {"indices": ids, "margins": row[ids], "labels": ids % 3},
        lambda row, ids: [{"sample_id": id_, "margin": row[id_]} for id_ in ids],
    ],
)
def test_pieces_with_ids_may_come_in_any_order_but_only_once(store, margins, batch):
    writer, parts = store.writer("mine", 1), np.split(np.random.default_rng(0).permutation(30), [9, 29])
    for row in margins[:2]:
        for ids in parts:
            writer.extend(batch(row, ids))
    writer.extend(batch(margins[2], parts[0]))
    with pytest.raises(StoreError, match="which this model has already"):
        writer.extend(batch(margins[3], parts[0]))
    with pytest.raises(StoreError, match="only 9 of 30"):
        writer.close()
    np.testing.assert_array_equal(store.margins("mine", 1), margins[:2])


@pytest.mark.parametrize("size", [5, 7])
@pytest.mark.parametrize("is_flushed", [False, True])
def test_models_from_pieces_are_withdrawn_once_the_pieces_prove_out_of_step(store, path, margins, size, is_flushed):
    """The last piece ends short of a model, or passes its end."""

    def loop():
        with store.writer("mine", 1) as writer:
            writer.append(margins[0])
            for piece in np.split(margins[1:3].ravel(), 12):
                writer.extend(piece)
            if is_flushed:
                writer.flush()
            for _ in range(5):
                writer.extend(margins[3, :size])

    with pytest.raises(StoreError, match="withdrawn the 2 models") as refusal:
        loop()
    np.testing.assert_array_equal(open_store(path).margins("mine", 1), margins[:1])
    [folder] = {word.rstrip(".,") for word in str(refusal.value).split() if word.startswith("/")}
    np.testing.assert_array_equal(store.add(folder, "back", 1)[0], margins[1:3])


def test_an_interrupted_loop_keeps_the_models_that_its_pieces_finished(store, margins):
    def loop():
        with store.writer("mine", 1) as writer:
            for piece in np.split(margins[:2].ravel(), 4)[:3]:
                writer.extend(piece)
            raise KeyboardInterrupt

    with pytest.warns(StoreWarning, match="only 15 of 30"), pytest.raises(KeyboardInterrupt):
        loop()
    np.testing.assert_array_equal(store.margins("mine", 1), margins[:1])


def test_waiting_models_are_on_disk_and_are_committed_once_they_are_large(path, monkeypatch):
    store, model_bytes = create_store(path, 100_000, 0), 400_000
    monkeypatch.setattr(spool, "_BATCH_BYTES", 20 * model_bytes)
    models = (np.random.default_rng(seed).standard_normal(100_000, np.float32) for seed in range(20))
    with store.writer("pretrain") as writer:
        writer.append(next(models))
        tracemalloc.start()
        for margins in islice(models, 18):
            writer.append(margins)
        n_held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert n_held < 5 * model_bytes
        assert writer.model_ids == []
        writer.append(next(models))
        assert writer.model_ids == list(range(20))


def test_the_first_model_is_held_to_the_references_quantity(demo_path, path):
    store = open_store(demo_path).copy(path)
    probabilities = 1 / (1 + np.exp(-store.margins("oracle", 2)[0].to_numpy()))
    with store.writer("mine", 2) as writer, pytest.warns(StoreWarning, match="Model 0 of this writer.* probabilit"):
        writer.append(probabilities)
