import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_curve
from trees import SyntheticTree

from easydub_store import build_store
from easydub_store.metrics.attacks import Roc

FPRS = (0.001, 0.01)


def test_a_tpr_is_that_of_the_last_point_strictly_under_the_fpr():
    roc = Roc.of(np.array([1000.5, 995, 991.5, 991, 990.5, 3]), np.arange(1.0, 1001))
    # No false alarm is allowed under 0.001, and nine under 0.01: the negatives 992 to 1000. A tie with 991 is a tenth.
    assert [roc.tpr_below(fpr) for fpr in FPRS] == [1 / 6, 3 / 6]


def test_an_audit_gives_the_lira_tprs_of_scipy_and_scikit_learn(tmp_path, path):
    rng = np.random.default_rng(0)
    tree = SyntheticTree(tmp_path / "tree", n_models=40, n_train=400, logits=False)
    store = build_store(tree.root, path)
    number = store.add_forget_set(np.arange(300))
    pretrain = np.asarray(store.margins("pretrain"))
    oracle = pretrain.mean(axis=0) + rng.standard_normal(pretrain.shape, np.float32)
    oracle[:, :300] -= 2
    unlearned = (pretrain + oracle[::-1]) / 2 + rng.standard_normal(pretrain.shape, np.float32)
    store.add(oracle, "oracle", number)
    store.add(unlearned, "halfway", number)
    found = {row["metric"]: row["value"] for row in store.audit("halfway", number, split="forget").to_pylist()}

    # The shadows are pretrain's highest ids and the oracles' lowest. The other oracles are the non-members.
    scored = np.concatenate([unlearned[:20, :300], oracle[20:, :300]]).astype(float)
    shadows = pretrain[20:, :300].astype(float), oracle[:20, :300].astype(float)
    inside, outside = (stats.norm.logpdf(scored, np.median(side, axis=0), side.std(axis=0)) for side in shadows)
    is_member = np.repeat(np.arange(40) < 20, 300)
    for name, scores in {"lira_online": inside - outside, "lira_offline": -outside}.items():
        fpr, tpr, _ = roc_curve(is_member, scores.ravel(), drop_intermediate=False)
        expected = [tpr[fpr < most][-1] for most in FPRS]
        assert 0 < expected[0] < expected[1] < 1
        assert [found[f"{name}_tpr_at_{most}"] for most in FPRS] == pytest.approx(expected, abs=1e-12)
