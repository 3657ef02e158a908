"""Checkpoints as people save them, for `score`, `add` and `unlearn`."""

import shutil

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import tiny
from tiny import FLAGS, OWN, checkpoint, models
from torch import nn

from easydub_store import StoreError, StoreWarning, create_store, open_store

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Flagged")]


def behind(prefix, state):
    return {prefix + key: value for key, value in state.items()}


SAVED = {
    "plain.pt": lambda state: state,
    "parallel.pth": lambda state: behind("module.", state),
    "compiled.pt": lambda state: behind("module._orig_mod.", state),
    "compiled_in_parts.pt": lambda state: {key.replace(".", "._orig_mod.", 1): value for key, value in state.items()},
    "script.pth.tar": lambda state: {"epoch": 3, "state_dict": state, "optimizer": {"state": {}, "param_groups": []}},
    "lightning.ckpt": lambda state: {
        "state_dict": behind("net.backbone.", state) | {"criterion.weight": torch.ones(3)},
        "global_step": 6,
        "pytorch-lightning_version": "2.5.0",
    },
}


@pytest.mark.parametrize("name", SAVED)
def test_a_checkpoint_gives_its_models_margins_however_it_was_saved(base, tmp_path, name):
    (tmp_path / "mine").mkdir()
    for model in range(2):
        torch.save(SAVED[name](checkpoint(base, "pretrain", model)), tmp_path / f"mine/{model}_{name}")
    store = open_store(base)
    store.add(tmp_path / "mine", "added", 1, **OWN)
    store.unlearn(lambda model, retain, forget: None, 1, 2, name="nothing", checkpoints=tmp_path / "mine", **OWN)
    for method in ("added", "nothing"):
        np.testing.assert_array_equal(store.margins(method, 1), np.asarray(store.margins("pretrain"))[:2])


def test_a_model_is_known_by_its_folder_where_its_file_has_only_an_epoch_and_a_step(base, tmp_path):
    for model, epoch in [(0, 2), (1, 2), (1, 0)]:
        (folder := tmp_path / f"logs/version_{model}/checkpoints").mkdir(parents=True, exist_ok=True)
        state = checkpoint(base, "pretrain" if epoch == 2 else "oracle", model)
        torch.save({"state_dict": state}, folder / f"epoch={epoch}-step=6-val_loss=0.25.ckpt")
    store = open_store(base)
    store.unlearn(lambda model, retain, forget: None, 1, 2, name="nothing", checkpoints=tmp_path / "logs", **OWN)
    np.testing.assert_array_equal(store.margins("nothing", 1), np.asarray(store.margins("pretrain"))[:2])


def test_resnet9_keeps_the_module_inside_its_own_keys(run, resnet, images, tmp_path):
    for model, prefix in enumerate(["model.module.", "learner._orig_mod."]):
        torch.save({"state_dict": behind(prefix, checkpoint(resnet, "oracle", model))}, tmp_path / f"{model}.pt")
    run("add", resnet, tmp_path / "*.pt", "--method", "mine", "--forget-set", 1, "--data", images)
    store = open_store(resnet)
    np.testing.assert_allclose(store.margins("mine", 1), store.margins("oracle", 1), atol=1e-5)
    torch.save(tiny.network().state_dict(), tmp_path / "other.pt")
    assert "as --network" in run.error("score", resnet, tmp_path / "other.pt", "--forget-set", 1)


def test_score_takes_checkpoints_of_a_users_network(run, base, tmp_path):
    for model in range(3):
        torch.save(checkpoint(base, "pretrain", model), tmp_path / f"{model}.pt")
    rows = run.rows("score", base, tmp_path / "*.pt", "--forget-set", 1, *FLAGS)
    yours, pretrain = ([row["mean"] for row in rows if row["method"] == name] for name in ("yours", "pretrain"))
    assert yours == pretrain
    assert len(yours) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: behind("student.", state) | behind("teacher.", state), "'student.', 'teacher.'"),
        (lambda state: behind("net.", state) | {"normalise.mean": torch.ones(6)}, "also holds normalise.mean"),
        (lambda state: {key: value for key, value in state.items() if key != "3.bias"}, "without 3.bias"),
        (lambda state: tiny.network(hidden=9).state_dict(), "does not fit tiny:network"),
    ],
)
def test_weights_that_may_not_be_the_networks_are_refused(base, tmp_path, change, message):
    torch.save(change(checkpoint(base, "pretrain")), tmp_path / "0.pt")
    with pytest.raises(StoreError, match=rf"0\.pt .*{message}"):
        open_store(base).score(tmp_path / "0.pt", 1, **OWN)


def test_models_from_a_users_own_loop_can_be_unlearned_from(base, tmp_path):
    """A wrong checkpoint is noticed, and the cost is unknown, since the recipe is."""
    for model, source in enumerate([0, 2]):
        torch.save(checkpoint(base, "pretrain", source), tmp_path / f"id_{model}.pt")
    store = create_store(tmp_path / "mine.store", 40, 12, tiny.LABELS.numpy())
    store.add(tmp_path / "*.pt", "pretrain", **OWN)
    store.add_forget_set([1, 2])
    store.unlearn("ascent", 1, 2, checkpoints=tmp_path / "*.pt", **OWN)
    assert [row["cost"] for row in models(tmp_path / "mine.store", "ascent")] == [None, None]
    shutil.copy(tmp_path / "id_1.pt", tmp_path / "id_0.pt")
    with pytest.warns(StoreWarning, match="does not give its pretrain model's stored margins"):
        store.unlearn("finetune", 1, 1, checkpoints=tmp_path / "*.pt", **OWN)
    with pytest.raises(StoreError, match="does not record how its models were trained"):
        store.unlearn("retrain", 1, 1, **OWN)


def test_a_users_own_function_starts_from_checkpoints_on_the_hub(run, hub, resnet, images, tmp_path, monkeypatch):
    store, tree = open_store(resnet), tmp_path / "tree"
    store.export(tree, "npy")
    (folder := tree / "models/cifar10/pretrain/resnet9").mkdir(parents=True)
    for row in models(resnet, "pretrain"):
        shutil.copy(resnet / row["checkpoint"], folder / f"id_{row['model_id']}_epoch_1.pt")
    hub.serve_folder("lab/tree", tree)
    run("ingest", "hf://datasets/lab/tree", tmp_path / "ingested")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def double(model, retain, forget, by=1):\n    model[9].weight.data *= by\n")
    command = ["unlearn", "ingested", "--method", "mine:double", "--param", "by=2", "--forget-set", 1, "--data", images]
    run(*command, "--n-models", 1)
    assert sum(request.path.endswith(".pt") for request, _ in hub.log) == 1
    run(*command, "--n-models", 2, "--checkpoints", tree)
    doubled = open_store("ingested").logits("double", 1)
    np.testing.assert_allclose(doubled, 2 * np.asarray(store.logits("pretrain")), atol=1e-5)


def tied(is_tied=True):
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3))
    if is_tied:
        model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("left_out", [None, "0.weight", "2.weight"])
def test_a_tied_weight_may_be_saved_under_any_of_its_names(path, tmp_path, left_out):
    store, model = create_store(path, 40, 12, tiny.LABELS.numpy()), tied()
    torch.save({f"net.{key}": value for key, value in model.state_dict().items() if key != left_out}, tmp_path / "0.pt")
    store.add(tmp_path / "0.pt", "pretrain", network=tied, data=tiny.data)
    np.testing.assert_allclose(store.logits("pretrain"), [model(tiny.INPUTS).detach()], atol=1e-6)


def test_two_different_weights_are_not_loaded_into_one_that_is_tied(path, tmp_path):
    torch.save(tied(is_tied=False).state_dict(), tmp_path / "0.pt")
    with pytest.raises(StoreError, match=r"different weights under 0\.weight, 2\.weight, which are one tied weight"):
        create_store(path, 40, 12, tiny.LABELS.numpy()).add(tmp_path / "0.pt", "pretrain", network=tied, data=tiny.data)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["0.pt"], "is not a state dict"),
        (["best_0.pt", "last_0.pt"], "both look like model 0"),
        (["best.pt"], "no checkpoint of pretrain .* for model 0"),
    ],
)
def test_a_folder_without_one_state_dict_for_each_model_is_refused(base, tmp_path, names, message):
    (folder := tmp_path / "mine").mkdir()
    for name in names:
        torch.save(torch.zeros(3), folder / name)
    with pytest.raises(StoreError, match=message):
        open_store(base).unlearn("finetune", 1, 1, checkpoints=folder, **OWN)
