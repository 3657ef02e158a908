"""`train` and `unlearn` from end to end, on a few synthetic images."""

import hashlib
import io
import json
import pickle
import re
import shutil
import signal
import subprocess
import tarfile
import time

import numpy as np
import pytest
from project import COMMAND
from trap import Trap
from trees import synthetic_images

torch = pytest.importorskip("torch")

from easydub_store import StoreError, open_store, train_models
from easydub_store.train import cifar, loop
from easydub_store.train.device import DeviceData

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Flagged")]
LABELS = np.r_[6, 9, 9, 4, 1, 1, 2, 7, 8, 3, np.arange(40) % 10]  # they begin as CIFAR-10's do
FORGET = [31, 4, 17, 8, 22]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return synthetic_images(tmp_path_factory.mktemp("train") / "images", LABELS, 40)


@pytest.fixture(scope="module")
def images(data):
    return cifar.load_images(data)


@pytest.fixture(scope="module")
def trained(data):
    store = train_models(data / "base.store", None, 3, seed=0, data=data, width=4, epochs=3, batch_size=20)
    store.add_forget_set(FORGET)
    train_models(data / "base.store", 1, 3, seed=0, data=data)
    return data / "base.store"


@pytest.fixture
def base(trained, path):
    return shutil.copytree(trained, path)


def models(path, method):
    return (
        open_store(path)
        .sql("FROM models WHERE method = ? ORDER BY model_id, epoch", [method])
        .to_arrow_table()
        .to_pylist()
    )


def test_a_model_is_stored_with_all_its_facts_and_its_checkpoint_gives_its_margins(run, base, data, tmp_path):
    (tmp_path / "mine").mkdir()
    for row, prefix in zip(models(base, "oracle"), ["", "model.", "module."], strict=True):
        assert (row["epoch"], row["origin"], row["seed"], row["device"], row["cost"]) == (
            2,
            "trained",
            row["model_id"],
            "cpu",
            1,
        )
        assert (json.loads(row["recipe"])["width"], torch.__version__ in row["versions"], row["seconds"] > 0) == (
            4,
            True,
            True,
        )
        state = torch.load(base / row["checkpoint"], weights_only=True)
        torch.save({prefix + key: value for key, value in state.items()}, tmp_path / f"mine/{row['model_id']}.pt")
    run("add", base, tmp_path / "mine", "--method", "mine", "--forget-set", 1, "--data", data)
    store = open_store(base)
    np.testing.assert_allclose(store.margins("mine", 1), store.margins("oracle", 1), atol=1e-5)
    assert store.sql("SELECT accuracy FROM models WHERE method = 'oracle' ORDER BY model_id").fetchnumpy()[
        "accuracy"
    ] == pytest.approx(
        (np.asarray(store.logits("oracle", 1, "val")).argmax(2) == cifar.load_images(data).labels[40:]).mean(1)
    )
    assert store.copy(tmp_path / "copy").verify()["n_bytes"] == store.verify()["n_bytes"]
    (base / row["checkpoint"]).write_bytes(b"x")
    assert "checkpoint of oracle (forget set 1, epoch 2), model 2" in run.error("verify", base)


def test_no_forget_image_reaches_an_oracles_batch(base, data, monkeypatch):
    seen, batch = set(), DeviceData.batch
    monkeypatch.setattr(DeviceData, "batch", lambda self, ids: seen.update(ids.flatten().tolist()) or batch(self, ids))
    train_models(base, 1, 2, seed=3, data=data, group=2)
    assert seen == set(range(40)) - set(FORGET)


def test_the_same_seed_in_two_ensembles_gives_unrelated_models(base):
    a, b = (
        torch.load(base / models(base, method)[0]["checkpoint"])["3.0.weight"].flatten()
        for method in ("pretrain", "oracle")
    )
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.2


def test_fresh_seeds_are_named_so_that_the_run_can_resume(run, base, data):
    command = ["train", base, "--forget-set", 1, "--n-models", 1, "--data", data]
    notes = run(*command).stderr
    assert "too few" in notes
    assert re.search(r"about \d+ seconds", notes)
    version = open_store(base).version
    assert "already has" in run(*command, "--seed", re.search(r"again with --seed (\d+)", notes)[1]).stderr
    assert open_store(base).version == version


def test_new_oracles_are_tested_against_the_existing(run, base, data):
    options = ["train", base, "--forget-set", 1, "--data", data, "--group", 4]
    run(*options, "--n-models", 12, "--seed", 0)
    assert "no difference found" in run(*options, "--n-models", 12, "--seed", 100).stderr
    other = [*options, "--n-models", 12, "--seed", 200, "--batch-size", 4]
    assert "batch_size 20, not 4" in run.error(*other)
    assert "can be told apart" in run(*other, "--mix-recipes").stderr


def test_an_ensemble_of_unknown_recipe_is_not_joined_silently(run, mini_path, path, data):
    assert "theirs is not recorded" in run.error(
        "train", shutil.copytree(mini_path, path), "--forget-set", 1, "--n-models", 1, "--data", data
    )


@pytest.mark.parametrize("value", [float("nan"), 0.0])
def test_a_diverged_model_is_never_appended(base, data, monkeypatch, value):
    train = loop.Trainer.train

    def ruin_the_first(self, *arguments):
        states = train(self, *arguments)
        states[0]["9.weight"].fill_(value)
        return states

    monkeypatch.setattr(loop.Trainer, "train", ruin_the_first)
    with pytest.raises(StoreError, match="seeds 3 diverged"):
        train_models(base, 1, 2, seed=3, data=data, group=2)
    assert [row["seed"] for row in models(base, "oracle")] == [0, 1, 2, 4]


@pytest.mark.parametrize("writable", ["disk", "s3"], indirect=True)
def test_two_jobs_at_once_one_killed_and_resumed(run, writable, trained, data):
    url = writable.new_url()
    open_store(trained).copy(url)
    commands = [
        ["train", url, "--forget-set", "1", "--n-models", "12", "--seed", seed, "--data", data, "-q"]
        for seed in ("10", "18")
    ]
    victim, survivor = (subprocess.Popen([*COMMAND, *command], stdout=subprocess.DEVNULL) for command in commands)
    while 10 not in [row["seed"] for row in models(url, "oracle")] and victim.poll() is None:
        time.sleep(0.02)
    victim.send_signal(signal.SIGKILL)
    assert (victim.wait(), survivor.wait()) == (-signal.SIGKILL, 0)
    run(*commands[0])
    rows = models(url, "oracle")
    assert sorted(row["seed"] for row in rows) == [0, 1, 2, *range(10, 30)]
    assert [row["model_id"] for row in rows] == list(range(23))
    assert len(np.unique(open_store(url).margins("oracle", 1), axis=0)) == 23
    assert "intact" in run("verify", url).stdout


def test_each_device_gets_a_process(base, data):
    train_models(base, 1, 4, seed=3, data=data, device="cpu,cpu")
    assert sorted(row["seed"] for row in models(base, "oracle")) == list(range(7))


def test_retraining_sits_on_the_floor_and_pretrain_far_above_it(path, tmp_path):
    """The images are noise, so a model knows a label only if it was trained on it."""
    data = synthetic_images(tmp_path / "images", LABELS[:20], 10)
    store = train_models(path, None, 8, seed=0, data=data, width=4, epochs=30, batch_size=10)
    store.add_forget_set([0, 3, 6])
    store = train_models(path, 1, 8, seed=0, data=data)
    store.unlearn("retrain", 1, 8, data=data)

    retrained, pretrained = (np.asarray(store.margins(name, 1, "forget")) for name in ("retrain", "pretrain"))
    assert retrained.max() < pretrained.min()
    assert min(store.compare("retrain", "oracle", 1)["p_value"].to_pylist()) > 0.05
    [retrain], [pretrain] = (store.klom(name, split="forget").summary.to_pylist() for name in ("retrain", "pretrain"))
    assert retrain["p95"] <= retrain["floor_high"] < pretrain["p95"]


def test_the_demo_can_be_appended_to(demo_path, path, shared):
    store = train_models(shutil.copytree(demo_path, path), 1, 2, seed=49, data=shared / "data/cifar10")
    margins = np.asarray(store.margins("oracle", 1, "retain")).mean(1)
    assert len(margins) == 51
    assert abs(margins[50] - margins[:50].mean()) < 4 * margins[:50].std()


def test_unlearn_adds_the_chosen_epochs_with_their_cost_and_resumes(run, base, data):
    command = [
        "unlearn",
        base,
        "--method",
        "finetune",
        "--forget-set",
        1,
        "--data",
        data,
        "--param",
        "epochs=3",
        "--epoch",
        0,
        "--epoch",
        2,
    ]
    run(*command, "--n-models", 1)
    run(*command, "--n-models", 3)
    assert "already has" in run(*command, "--n-models", 3).stderr
    found = [(row["model_id"], row["epoch"], round(row["cost"], 3)) for row in models(base, "finetune")]
    assert found == [(model, epoch, cost) for model in range(3) for epoch, cost in ((0, 0.333), (2, 1))]
    assert "another --name" in run.error(*command, "--n-models", 3, "--param", "lr=0.5")
    assert "Its settings are: epochs, lr" in run.error(*command, "--n-models", 3, "--param", "rate=0.5")
    assert "diverged" in run.error(*command, "--n-models", 1, "--param", "lr=1e30", "--name", "wild")
    assert "ends at epoch 2" in run.error(*command, "--n-models", 1, "--epoch", 3)


@pytest.mark.parametrize("method", ["noisy_descent", "ascent", "ascent-descent", "scrub", "retrain"])
def test_every_baseline_runs_and_is_scored(run, base, data, method):
    run("unlearn", base, "--method", method, "--forget-set", 1, "--n-models", 2, "--data", data)
    assert [row["n_models"] for row in run.rows("klom", base, "--method", method.replace("-", "_"))] == [2] * 3


def test_a_users_own_function_starts_from_checkpoints_on_the_hub(run, hub, base, data, tmp_path, monkeypatch):
    store, tree = open_store(base), tmp_path / "tree"
    store.export(tree, "npy")
    (tree / "models/cifar10/pretrain/resnet9").mkdir(parents=True)
    for row in models(base, "pretrain"):
        shutil.copy(base / row["checkpoint"], tree / f"models/cifar10/pretrain/resnet9/id_{row['model_id']}_epoch_2.pt")
    hub.serve_folder("lab/tree", tree)
    run("ingest", "hf://datasets/lab/tree", tmp_path / "ingested")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_methods.py").write_text(
        "def double(model, retain, forget, by=1):\n    model[9].weight.data *= by\n"
    )
    command = [
        "unlearn",
        "ingested",
        "--method",
        "my_methods:double",
        "--param",
        "by=2",
        "--forget-set",
        1,
        "--data",
        data,
    ]
    run(*command, "--n-models", 2)
    assert sum(request.path.endswith(".pt") for request, _ in hub.log) == 2
    run(*command, "--n-models", 3, "--checkpoints", tree)
    np.testing.assert_allclose(
        open_store("ingested").logits("double", 1), 2 * np.asarray(store.logits("pretrain")), atol=1e-5
    )


def batches(images, as_pickles):
    files = {}
    for name, rows in {"data_batch_2": slice(25, 40), "test_batch": slice(40, None), "data_batch_1": slice(25)}.items():
        pixels, labels = images.pixels[rows].reshape(-1, 3072), images.labels[rows]
        if as_pickles:
            files[f"cifar-10-batches-py/{name}"] = pickle.dumps({"data": pixels, "labels": labels.tolist()}, 4)
        else:
            files[f"cifar-10-batches-bin/{name}.bin"] = np.column_stack([labels.astype(np.uint8), pixels]).tobytes()
    return files


@pytest.mark.parametrize("as_pickles", [False, True])
def test_every_form_of_cifar_gives_the_same_images(images, web, tmp_path, monkeypatch, as_pickles):
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        for name, content in batches(images, as_pickles).items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content)
    monkeypatch.setattr(cifar, "ARCHIVE_URL", web.url_of(tmp_path / "cifar.tar.gz"))
    with pytest.raises(StoreError, match="wrong checksum"):
        cifar.load_images(None)
    monkeypatch.setattr(cifar, "ARCHIVE_MD5", hashlib.md5((tmp_path / "cifar.tar.gz").read_bytes()).hexdigest())
    for source in (None, None, tmp_path, (tmp_path / name).parent, tmp_path / "cifar.tar.gz"):
        loaded = cifar.load_images(source)
        assert (loaded.n_train, loaded.labels.tolist()) == (40, images.labels.tolist())
        np.testing.assert_array_equal(loaded.pixels, images.pixels)
    assert len(web.log) == 2


def test_bad_data_is_explained(run, base, images, tmp_path):
    command = ["train", base, "--forget-set", 1, "--n-models", 1, "--data", tmp_path]
    assert "no training and test images" in run.error(*command)
    np.savez(tmp_path / "train.npz", images=images.pixels[:40][::-1], labels=images.labels[:40][::-1])
    np.savez(tmp_path / "test.npz", images=images.pixels[40:], labels=images.labels[40:])
    assert "in another order" in run.error(*command)
    np.savez(tmp_path / "train.npz", images=images.pixels[:40], labels=images.labels[:40])
    np.savez(tmp_path / "test.npz", images=images.pixels[:10], labels=images.labels[:10])
    assert "Its validation set is another" in run.error(*command)
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps(Trap(tmp_path / "trap")))
    assert "never loaded" in run.error(*command)
    assert not (tmp_path / "trap").exists()
    assert "no device 'cuda:99'" in run.error(*command, "--device", "cuda:99")
    assert "--n-train is 7" in run.error(*command, "--n-train", 7)
