"""Many processes: independent jobs, a process for each device, and Dask."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import tiny
from project import COMMAND, REPOSITORY
from tiny import FLAGS, OWN, models, seeds

from easydub_store import StoreError, StoreWarning, open_store, train_models

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Flagged")]
SUPPORT = REPOSITORY / "tests/support"

UNGUARDED_SCRIPT = """
import sys
import tiny
from easydub_store import train_models

print("the script ran")
own = {"network": lambda: tiny.network(), "data": tiny.data(), "device": "cpu,cpu"}
train_models(sys.argv[1], 1, 4, seed=3, **own)
"""


@pytest.mark.parametrize("writable", ["disk", "s3"], indirect=True)
def test_a_job_that_is_killed_beside_another_resumes(run, writable, own_path):
    url = writable.new_url()
    open_store(own_path).copy(url)
    command = ["train", url, "--forget-set", "1", "--n-models", "10", *FLAGS, "-q", "--seed"]
    victim = subprocess.Popen([*COMMAND, *command, "10"], stdout=subprocess.DEVNULL, cwd=SUPPORT)
    while len(open_store(url).margins("oracle", 1)) == 3 and victim.poll() is None:
        time.sleep(0.1)
    run(*command[:5], 1, *command[6:], 18)
    victim.send_signal(signal.SIGKILL)
    victim.wait()
    run(*command, 10)
    assert sorted(seeds(url)) == [0, 1, 2, *range(10, 20)]
    assert [row["model_id"] for row in models(url, "oracle")] == list(range(13))
    assert "intact" in run("verify", url).stdout


def test_a_script_with_no_main_guard_trains_on_several_devices(base, own_path, tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(SUPPORT), *sys.path])}
    done = subprocess.run([sys.executable, script, base], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "the script ran\n"), done.stderr
    alone = train_models(shutil.copytree(own_path, tmp_path / "alone"), 1, 4, seed=3, **OWN)
    in_order = np.asarray(open_store(base).margins("oracle", 1))[np.argsort(seeds(base))]
    np.testing.assert_allclose(in_order, alone.margins("oracle", 1), atol=1e-5)


def test_a_grid_is_spread_over_devices_and_what_finished_outlives_a_process_that_dies(base):
    def mark(model, retain, forget, dies):
        time.sleep(0.2)
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)
        model[3].weight.data *= 0
        model[3].bias.data[0] = os.getpid()

    with pytest.raises(StoreError, match="process died"):
        open_store(base).unlearn(mark, 1, 3, grid={"dies": [False, True]}, device="cpu,cpu", **OWN)
    processes = np.asarray(open_store(base).logits("mark(dies=false)", 1))[:, 0, 0].tolist()
    assert (len(processes), len(set(processes) - {os.getpid()})) == (3, 2)


def test_a_grid_on_dask_gives_the_models_that_it_gives_here(base, own_path, tmp_path):
    distributed = pytest.importorskip("distributed")
    here, there = open_store(own_path).copy(tmp_path / "here"), open_store(base)
    options = {"network": lambda: tiny.network(), "data": tiny.data(), "grid": {"lr": [0.1, 1e30]}}
    with (
        distributed.Client(processes=False, n_workers=2, dashboard_address=None, host="127.0.0.1") as client,
        pytest.warns(StoreWarning, match="diverged on 2 of 2"),
    ):
        there.unlearn("salun", 1, 2, scheduler=client, **options)
    here.unlearn("salun", 1, 2, **options | {"grid": {"lr": [0.1]}})
    np.testing.assert_array_equal(there.margins("salun(lr=0.1)", 1), here.margins("salun(lr=0.1)", 1))
