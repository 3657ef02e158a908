import pytest

from easydub_store import StoreError, open_store
from easydub_store.cli import cli
from easydub_store.cli.spelling import in_flags


@pytest.mark.parametrize(
    ("python", "flags"),
    [
        ("Lower `n_models=`.", "Lower --n-models."),
        ("Use `floor='normal'`, or `n_models=25`.", "Use --floor normal, or --n-models 25."),
        ("`paired=True`, `quantity='logits'`, `forget_set=None`", "--paired, --logits, --forget-set none"),
        ("Run `build_store(labels=…)` or `train_models()`.", "Run `ingest --labels` or `train`."),
        ("`compact(prune=True, keep_days=0)`", "`compact --prune --keep-days 0`"),
        ("`parameters={'limit': VALUE}`", "--param limit=VALUE"),
        ("No method `lr=0.1`, `scrub(lr=0.1)` or n_models=5.", "No method `lr=0.1`, `scrub(lr=0.1)` or n_models=5."),
    ],
)
def test_an_option_is_respelled_and_a_users_text_is_not(python, flags):
    assert in_flags(python, cli) == flags


def test_one_error_names_an_argument_in_python_and_a_flag_in_the_shell(run, demo_path):
    with pytest.raises(StoreError, match="Lower `n_models=`"):
        open_store(demo_path).klom(n_models=51)
    assert "Lower --n-models." in run.error("klom", demo_path, "--n-models", 51)
