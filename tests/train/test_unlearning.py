"""`unlearn` from end to end: epochs, costs, settings and grids."""

import json
from functools import partial

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from tiny import FLAGS, OWN, files, models

from easydub_store import StoreError, StoreWarning, open_store
from easydub_store.train import unlearning
from easydub_store.train.baselines import BASELINES
from easydub_store.train.method import Method

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Flagged")]


def settings_in(path):
    rows = (
        open_store(path).sql("SELECT method, family, params, n_models FROM ensembles WHERE forget_set = 1").fetchall()
    )
    return {method: (family, json.loads(params), n) for method, family, params, n in rows if method != "oracle"}


def scale(model, retain, forget, by=1.0, plus=0.0):
    model[3].weight.data *= by
    model[3].bias.data = model[3].bias.data * by + plus


def test_unlearn_adds_the_chosen_epochs_with_their_cost_and_resumes(run, base):
    command = ["unlearn", base, "--method", "finetune", "--forget-set", 1, *FLAGS, "--param", "epochs=3"]
    command += ["--epoch", 0, "--epoch", 2]
    run(*command, "--n-models", 1)
    run(*command, "--n-models", 3)
    assert "already has" in run(*command, "--n-models", 3).stderr
    found = [(row["model_id"], row["epoch"], round(row["cost"], 3)) for row in models(base, "finetune")]
    assert found == [(model, epoch, cost) for model in range(3) for epoch, cost in ((0, 0.333), (2, 1))]
    assert settings_in(base) == {"finetune": ("finetune", {"batch_size": 64, "epochs": 3, "lr": 0.001}, 3)}
    assert "another --name" in run.error(*command, "--n-models", 3, "--param", "lr=0.5")
    assert "Its settings are: epochs, lr" in run.error(*command, "--n-models", 3, "--param", "rate=0.5")
    assert "diverged" in run.error(*command, "--n-models", 1, "--param", "lr=1e30", "--name", "wild")
    assert "ends at epoch 2" in run.error(*command, "--n-models", 1, "--epoch", 3)


def test_all_eleven_baselines_run_on_resnet9_and_are_scored(run, resnet, images):
    names = [*BASELINES, "retrain"]
    for name in names:
        short = [] if name in ("ssd", "retrain") else ["--param", "epochs=1"]
        method = name.replace("_", "-")
        run("unlearn", resnet, "--method", method, "--forget-set", 1, "--n-models", 1, "--data", images, *short)
    scored = {row["method"] for row in run.rows("klom", resnet, "--method", "all", "--n-oracles", 2)}
    assert (len(names), scored) == (11, {*names, "pretrain"})


def test_a_grid_runs_every_combination_under_its_own_name_and_resumes(base):
    store, calls = open_store(base), []

    def counted(model, retain, forget, by=1.0, plus=0.0, tag=""):
        calls.append((by, plus))
        scale(model, retain, forget, by, plus)

    options = {"name": "scale", "settings": {"tag": "a"}, **OWN}
    store.unlearn(counted, 1, 1, grid={"plus": [0, 1], "by": np.array([2.0])}, **options)
    calls.clear()
    store.unlearn(counted, 1, 2, grid={"by": (2.0, 3.0, 2.0), "plus": range(2)}, **options)
    assert sorted(calls) == [(2, 0), (2, 1), (3, 0), (3, 0), (3, 1), (3, 1)]
    pretrain, expected = np.asarray(store.logits("pretrain"))[:2], {}
    for by, plus in set(calls):
        name = f"scale(by={by}, plus={plus}, tag=a)"
        expected[name] = ("scale", {"by": by, "plus": plus, "tag": "a"}, 2)
        np.testing.assert_allclose(store.logits(name, 1), by * pretrain + plus, atol=1e-5)
    assert settings_in(base) == expected


def test_settings_reach_a_method_as_they_were_given_and_are_recorded_as_numbers_and_names(base):
    store, calls = open_store(base), []

    def noted(model, retain, forget, clip=0, betas=(), by=1.0, change=scale):
        calls.append((clip, betas, by))
        change(model, retain, forget, by)

    grid = {"clip": iter([float("inf")]), "betas": [(0.5, 0.9)], "by": torch.tensor([0.1])}
    store.unlearn(noted, 1, 1, grid=grid, **OWN)
    store.unlearn(partial(noted, clip=2), 1, 1, settings={"by": np.float32(0.1)}, **OWN)
    assert calls == [(float("inf"), (0.5, 0.9), 0.1), (2, (), 0.1)]
    recorded = {"method": "noted", "clip": 2, "betas": [], "by": 0.1, "change": f"{__name__}:scale"}
    assert json.loads(models(base, "noted")[0]["recipe"]) == recorded


def test_a_name_that_claims_a_setting_which_was_not_given_gets_a_warning(base):
    with pytest.warns(StoreWarning, match=r"runs with lr=0\.001"):
        open_store(base).unlearn("finetune", 1, 1, name="tuned(lr=0.5)", **OWN)


def test_a_setting_that_diverges_is_reported_and_the_rest_go_on(run, base):
    command = ["unlearn", base, "--method", "finetune", "--forget-set", 1, "--n-models", 2, *FLAGS]
    notes = run(*command, "--grid", "lr=1e30,0.01", "--grid", "epochs=2", "--grid", "lr=0.1").stderr
    assert "finetune(epochs=2, lr=1e+30) diverged on 2 of 2 models" in notes
    assert list(settings_in(base)) == ["finetune(epochs=2, lr=0.01)", "finetune(epochs=2, lr=0.1)"]
    assert "Every setting of the grid diverged" in run.error(*command, "--grid", "lr=1e30,1e31")


def test_the_command_gives_a_function_the_values_that_were_typed(run, base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typed.py").write_text(
        "def shift(model, retain, forget, clip=1, layers=(), norm=2, frozen=True, mode=''):\n"
        "    print('given', repr((clip, layers, norm, frozen, mode)))\n"
        "    model[3].bias.data[0] += clip or 2\n"
    )
    command = ["unlearn", base, "--method", "typed:shift", "--forget-set", 1, "--n-models", 1, *FLAGS]
    command += ["--param", "layers=[0, 3]", "--param", "norm=inf", "--param", "frozen=FALSE", "--param", "mode=none"]
    printed = run(*command, "--grid", "clip=None,0.5").stdout
    assert "given (None, [0, 3], inf, False, 'none')" in printed
    assert "given (0.5, [0, 3], inf, False, 'none')" in printed


def test_a_setting_that_loses_some_models_is_said_to_be_flattered(base):
    factors = iter([1, float("inf"), 1])
    with pytest.warns(StoreWarning, match=r"diverged on 1 of 3 models \(1\). Its scores rest on the others"):
        open_store(base).unlearn(
            lambda *given, lr: scale(*given, by=next(factors)), 1, 3, name="shaky", grid={"lr": 1}, **OWN
        )
    assert [row["model_id"] for row in models(base, "shaky(lr=1)")] == [0, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"lr": [0.1, -1]}}, "lr is '-1', but must be a positive number"),
        ({"grid": {"salient_share": [0.5, 50]}}, "from 0 to 1"),
        ({"grid": {"rate": [0.1]}}, "Its settings are: epochs, lr"),
        ({"grid": {"lr": []}}, "no values for lr"),
        ({"grid": [0.1]}, "must be dicts"),
        ({"grid": {"lr": [0.1]}, "settings": {"lr": 0.2}}, "Give it once"),
        ({"grid": {"epochs": [3, 1]}, "epoch": 2}, r"salun\(epochs=1\) ends at epoch 0"),
    ],
)
def test_a_bad_grid_is_refused_before_any_of_it_runs(base, options, message):
    before = files(base)
    with pytest.raises(StoreError, match=message):
        open_store(base).unlearn("salun", 1, 1, **options, **OWN)
    assert files(base) == before


def test_oracle_matching_never_sees_the_oracles_that_score_it(base, own_path, tmp_path):
    store, without = open_store(base), open_store(own_path).copy(tmp_path / "without")
    without.remove("oracle")
    for each in (store, without):
        each.unlearn("oracle_matching", 1, 1, **OWN)
    np.testing.assert_array_equal(store.logits("oracle_matching", 1), without.logits("oracle_matching", 1))
    assert len(models(base, "oracle")) == 3
    assert models(base, "oracle_matching")[0]["cost"] == pytest.approx(10 + 5 * (5 + 15) / (3 * 35))
    with pytest.raises(StoreError, match="the very oracles that it matches"):
        store.unlearn("oracle_matching", 1, 1, name="leak", settings={"targets": "oracle"}, **OWN)


def test_a_method_is_supplied_with_a_stored_methods_logits_to_match(base):
    store = open_store(base)
    store.unlearn(scale, 1, 2, settings={"by": -1}, **OWN)
    settings = {"targets": "scale", "epochs": 30, "lr": 0.1, "retain_multiple": 7}
    store.unlearn("oracle_matching", 1, 1, name="datamodel_matching", settings=settings, **OWN)
    targets = np.asarray(store.logits("scale", 1, "forget")).mean(0)
    before, after = (np.asarray(store.logits(name, 1, "forget"))[0] for name in ("pretrain", "datamodel_matching"))
    assert np.square(after - targets).mean() < 0.05 * np.square(before - targets).mean()


def test_retrain_keeps_to_the_stores_recipe(base):
    with pytest.raises(StoreError, match=r"learning_rate 0\.05, not 0\.1"):
        open_store(base).unlearn("retrain", 1, 1, recipe={"learning_rate": 0.1}, **OWN)


def test_unlearn_prints_its_own_ensembles_and_no_others(run, base):
    command = ["unlearn", base, "--method", "finetune", "--forget-set", 1, "--param", "epochs=3", *FLAGS]
    run(*command, "--n-models", 1)
    [row] = run.rows(*command, "--n-models", 3)
    assert (row["method"], row["n_models"], row["n_new"], row["parent"]) == ("finetune", 3, 2, "pretrain (epoch 2)")
    assert "oracle" not in run(*command, "--n-models", 3).stdout


def shrinking(by):
    return lambda model, retain, forget: scale(model, retain, forget, by)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": shrinking(0.3)}, "made by other code"),
        ({"seed": 1}, "from `seed=0`"),
        ({"seed_name": "other"}, "another `seed_name=`"),
        ({"start_from": "ascent"}, "started from other models"),
    ],
)
def test_a_run_that_differs_is_neither_skipped_nor_mixed_but_can_replace(base, change, message):
    store, first = open_store(base), {"method": shrinking(0.9), "forget_set": 1, "name": "mine", **OWN}
    store.unlearn("ascent", 1, 3, keep_checkpoints=True, **OWN)
    store.unlearn(n_models=2, **first)
    before, old = files(base), models(base, "mine")[0]
    for n_models in (2, 3):
        with pytest.raises(StoreError, match=rf"{message}.*another `name=`.*`replace=True`"):
            store.unlearn(n_models=n_models, **first | change)
    assert files(base) == before
    store.unlearn(n_models=1, replace=True, **first | change)
    store.unlearn(n_models=2, **first | change)
    new, resumed = models(base, "mine")
    assert old["fingerprint"] != new["fingerprint"] == resumed["fingerprint"]
    assert old["created"] <= new["created"]


def test_a_method_resumes_where_its_source_is_gone_or_python_compiles_it_otherwise(base, monkeypatch):
    def mine(model, retain, forget):
        model[3].bias.data += 1

    store = open_store(base)
    store.unlearn(mine, 1, 1, **OWN)
    [(by_syntax, _, _)] = [row["fingerprint"].split("-") for row in models(base, "mine")]
    mine.__code__ = mine.__code__.replace(co_filename="gone.py")
    store.unlearn(mine, 1, 2, **OWN)
    monkeypatch.setattr(Method, "code_digests", lambda method: (by_syntax, "another"))
    store.unlearn(mine, 1, 3, **OWN)
    assert len(models(base, "mine")) == 3


def test_the_fingerprints_that_stores_hold_do_not_change(base):
    store = open_store(base)
    for method in ("ascent", "retrain"):
        store.unlearn(method, 1, 1, **OWN)
    assert models(base, "ascent")[0]["fingerprint"] == "aa4879548f4fce60-aa4879548f4fce60-19c35fb04b261edf"
    assert models(base, "retrain")[0]["fingerprint"] == "73eb29125853b007-73eb29125853b007-19c35fb04b261edf"


def test_replace_drops_every_old_epoch_but_only_once_a_new_model_is_made(base):
    store = open_store(base)
    store.unlearn("finetune", 1, 2, epoch=[0, 4], name="mine", **OWN)
    with pytest.raises(ZeroDivisionError):
        store.unlearn(lambda model, retain, forget: 1 / 0, 1, 1, name="mine", replace=True, **OWN)
    assert len(models(base, "mine")) == 4
    store.unlearn(scale, 1, 3, settings={"by": 2}, name="mine", replace=True, **OWN)
    assert [row["epoch"] for row in models(base, "mine")] == [None] * 3
    np.testing.assert_allclose(store.logits("mine", 1), 2 * np.asarray(store.logits("pretrain")), atol=1e-5)


def as_release_0_1(monkeypatch, store, method, record, **options):
    """Add one model as that release recorded it: with no fingerprint, and these settings."""
    with monkeypatch.context() as patch:
        facts = {"recipe": json.dumps({"method": method} | record)}
        patch.setattr(unlearning.Plan, "_shared_facts", lambda *given: facts)
        store.unlearn(method, 1, 1, **options, **OWN)


def test_models_from_before_fingerprints_resume_unless_their_baseline_was_mended(base, monkeypatch):
    store, steps = open_store(base), {"epochs": 5, "lr": 0.01, "batch_size": 64}
    scrub = steps | {"forget_batch_size": 16, "forget_epochs": 5, "temperature": 4.0}
    as_release_0_1(monkeypatch, store, "scrub", scrub)
    for other in ({"settings": {"kl_weight": 0.001}}, {"settings": {"lr": 0.1}}, {"seed": 1}):
        with pytest.raises(StoreError, match="already has models"):
            store.unlearn("scrub", 1, 2, **other, **OWN)
    for n_models in (2, 3):
        store.unlearn("scrub", 1, n_models, **OWN)
    assert [bool(row["fingerprint"]) for row in models(base, "scrub")] == [False, True, True]

    mended = {
        "neggrad_plus": steps | {"retain_weight": 0.9999},
        "ssd": {"batch_size": 64, "threshold": 10, "dampening": 1},
    }
    for method, record in mended.items():
        as_release_0_1(monkeypatch, store, method, record)
        with pytest.raises(StoreError, match="an earlier version of this baseline"):
            store.unlearn(method, 1, 2, **OWN)


def test_runs_share_their_random_numbers_only_when_they_are_asked_to(base):
    def noise(model, retain, forget, size=1):
        model[3].bias.data += size * torch.randn(3)

    store = open_store(base)
    store.unlearn(noise, 1, 2, **OWN)
    store.unlearn(noise, 1, 2, name="apart", **OWN)
    store.unlearn(noise, 1, 2, grid={"size": [2, 3]}, seed_name="noise", **OWN)

    def moved(name):
        return np.asarray(store.logits(name, 1))[:, 0] - np.asarray(store.logits("pretrain"))[:2, 0]

    for size in (2, 3):
        np.testing.assert_allclose(moved(f"noise(size={size})"), size * moved("noise"), atol=1e-5)
    assert not np.allclose(moved("apart"), moved("noise"), atol=0.01)
    assert not np.allclose(*moved("noise"), atol=0.01)
    with pytest.raises(StoreError, match="retraining would copy its models"):
        store.unlearn("retrain", 1, 1, seed_name="oracle", **OWN)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("fine_tune", {}, "There is no method 'fine_tune'"),
        ("finetune", {"name": "oracle"}, "cannot be stored as oracle"),
        ("finetune", {"from_forget_set": 1}, "is the forget set of `start_from=`"),
        ("bad_teacher", {"settings": {"network": "resnet9"}}, "network is not a setting"),
        (lambda model, retain, forget: None, {"name": "mine", "epoch": 0}, "mine has no epochs"),
    ],
)
def test_arguments_that_cannot_work_are_explained_and_nothing_is_stored(base, method, options, message):
    version = open_store(base).version
    with pytest.raises(StoreError, match=message):
        open_store(base).unlearn(method, 1, 1, **options, **OWN)
    assert open_store(base).version == version
