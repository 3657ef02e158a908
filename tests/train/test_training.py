"""`train` from end to end: what it stores, how it resumes, and what it will not mix."""

import json
import re
import shutil
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import tiny
from tiny import FLAGS, FORGET, OWN, checkpoint, files, models, seeds

from easydub_store import StoreError, StoreWarning, create_store, open_store, train_models
from easydub_store.train import loop, training
from easydub_store.train.loop import Trainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Flagged")]


def test_a_model_is_stored_with_its_facts_and_a_checkpoint_that_gives_its_logits(run, base):
    store, row = open_store(base), models(base, "oracle")[2]
    assert [row[name] for name in ("epoch", "origin", "seed", "device", "cost")] == [2, "trained", 2, "cpu", 1]
    recipe = json.loads(row["recipe"])
    assert [recipe[name] for name in ("architecture", "data", "optimizer")] == ["tiny:network", "tiny:data", "adamw"]
    assert torch.__version__ in row["versions"]
    model = tiny.network().eval()
    model.load_state_dict(checkpoint(base, "oracle", 2))
    logits = model(tiny.INPUTS).detach()
    np.testing.assert_allclose(np.asarray(store.logits("oracle", 1))[2], logits, atol=1e-5)
    assert row["accuracy"] == pytest.approx((logits.argmax(1) == tiny.LABELS)[40:].float().mean().item())
    (base / row["checkpoint"]).write_bytes(b"x")
    assert "checkpoint of oracle (forget set 1, epoch 2), model 2" in run.error("verify", base)


def test_no_forgotten_sample_reaches_an_oracles_batch(base):
    seen = set()

    def note(model, inputs):
        if model.training:
            seen.update(torch.cdist(inputs[0], tiny.INPUTS).argmin(1).tolist())

    def watched():
        model = tiny.network()
        model.register_forward_pre_hook(note)
        return model

    train_models(base, 1, 1, seed=3, network=watched, data=tiny.data)
    assert seen == set(range(40)) - set(FORGET)


def test_the_same_seed_in_two_ensembles_gives_unrelated_models(base):
    a, b = (checkpoint(base, method)["0.weight"] for method in ("pretrain", "oracle"))
    assert (a - b).abs().mean() > 0.15  # the first weights are uniform in ±0.41


def test_fresh_seeds_are_named_so_that_the_run_can_resume(run, base, monkeypatch):
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=count(step=7).__next__))  # for a trial's 35 samples
    command = ["train", base, "--forget-set", 1, "--n-models", 1, *FLAGS]
    notes = run(*command).stderr
    assert "too few" in notes
    assert "about 24 seconds" in notes  # three epochs of 35, and a third of a step for each of 52 evaluated
    version = open_store(base).version
    assert "already has" in run(*command, "--seed", re.search(r"again with --seed (\d+)", notes)[1]).stderr
    assert open_store(base).version == version


def test_a_wrong_device_is_refused_even_by_a_run_with_nothing_to_do(resnet):
    with pytest.raises(StoreError, match="There is no device 'gpu'"):
        train_models(resnet, 1, 1, seed=0, device="gpu")


def test_new_oracles_are_tested_against_the_existing(run, base):
    options = ["train", base, "--forget-set", 1, *FLAGS, "--n-models", 8]
    run(*options, "--seed", 0)
    assert "no difference found" in run(*options, "--seed", 100).stderr
    other = [*options, "--seed", 200, "--recipe", "learning_rate=0.5"]
    assert "learning_rate 0.05, not 0.5" in run.error(*other)
    assert "can be told apart" in run(*other, "--mix-recipes").stderr


def test_none_typed_for_a_recipes_setting_is_not_taken_for_its_usual_value(run, base):
    command = ["train", base, "--forget-set", 1, *FLAGS, "--n-models", 1]
    assert "weight_decay" in run.error(*command, "--recipe", "weight_decay=None")
    assert "no schedule 'None'" in run.error(*command, "--recipe", "schedule=None")


def test_an_ensemble_of_unknown_recipe_is_not_joined_silently(run, mini_path, path):
    message = run.error("train", shutil.copytree(mini_path, path), "--forget-set", 1, "--n-models", 1)
    assert "theirs is not recorded" in message


@pytest.mark.parametrize("forget_set", [1, "none"])
def test_a_longer_run_cannot_take_the_place_of_the_models_there(run, base, forget_set):
    before = files(base)
    command = ["train", base, "--forget-set", forget_set, "--n-models", 9, *FLAGS, "--epochs", 4, "--mix-recipes"]
    assert "would take the place of" in run.error(*command)
    assert files(base) == before


def test_models_that_are_mixed_with_some_of_no_epoch_join_them(path):
    store = create_store(path, 40, 12, tiny.LABELS.numpy())
    store.add(np.random.default_rng(0).normal(size=(4, 52)), "pretrain")
    with pytest.warns(StoreWarning, match="Mixing"):
        train_models(path, None, 1, epochs=2, mix_recipes=True, **OWN)
    assert [row["epoch"] for row in models(path, "pretrain")] == [None] * 5


@pytest.mark.parametrize("value", [float("nan"), 0.0])
def test_a_diverged_model_is_never_appended(base, monkeypatch, value):
    train, calls = Trainer.train, []

    def ruin_the_first(self, *arguments):
        calls.append(train(self, *arguments))
        calls[0][0]["3.weight"].fill_(value)
        return calls[-1]

    monkeypatch.setattr(Trainer, "train", ruin_the_first)
    with pytest.raises(StoreError, match="seeds 3 diverged"):
        train_models(base, 1, 2, seed=3, **OWN)
    assert seeds(base) == [0, 1, 2, 4]


def test_a_run_that_made_no_model_does_not_bind_the_store(path):
    with pytest.raises(StoreError, match="diverged"):
        train_models(path, None, 1, epochs=3, recipe={"optimizer": "sgd", "learning_rate": 1e30}, **OWN)
    train_models(path, None, 1, epochs=1, **OWN)
    train_models(path, None, 1, **OWN)
    assert {json.loads(row["recipe"])["learning_rate"] for row in models(path, "pretrain")} == {1e-3}


@pytest.mark.parametrize(
    ("forget_set", "seconds_between_commits", "message"),
    [
        (None, 2, "batch_size 5, not 64"),
        (1, 2, "batch_size 5, not 64"),
        (None, 0, "made with other code or settings"),  # the commit refuses the model
        (1, 0, "batch_size 5, not 64"),  # it is committed, and taken back
    ],
)
def test_two_jobs_cannot_both_begin_a_store_with_their_own_recipe(
    path, monkeypatch, forget_set, seconds_between_commits, message
):
    monkeypatch.setattr(training, "SECONDS_BETWEEN_COMMITS", seconds_between_commits)
    train = Trainer.train
    create_store(path, 40, 12).add_forget_set([1, 2])

    def overtaken(self, *arguments):
        monkeypatch.setattr(Trainer, "train", train)
        train_models(path, None, 1, seed=1, epochs=2, batch_size=5, **OWN)
        return train(self, *arguments)

    monkeypatch.setattr(Trainer, "train", overtaken)
    with pytest.raises(StoreError, match=message):
        train_models(path, forget_set, 1, seed=0, epochs=2, **OWN)
    assert (seeds(path, "pretrain"), seeds(path, "oracle")) == ([1], [])


def test_an_empty_store_gets_its_labels_from_the_dataset(path):
    create_store(path, 40, 12)
    store = train_models(path, None, 1, epochs=1, **OWN)
    assert store.sql("SELECT label FROM samples ORDER BY sample_id").fetchnumpy()["label"].tolist() == [*tiny.LABELS]
