"""The fast loop, on synthetic images."""

from dataclasses import replace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import tiny
from textbook import normalised, plain_loop

from easydub_store import StoreWarning
from easydub_store.train.cifar import CifarFiles
from easydub_store.train.device import DeviceData
from easydub_store.train.loop import Speed, Trainer
from easydub_store.train.recipe import RecipeChanges
from easydub_store.train.setup import Setup

pytestmark = pytest.mark.slow
IDS = np.arange(40)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(scope="module")
def setup(images):
    return Setup(None, images, RecipeChanges(width=4, epochs=2, batch_size=16), "cpu")


@pytest.fixture(scope="module")
def small():
    return Setup(tiny.network, tiny.data, RecipeChanges({"epochs": 2, "batch_size": 16, "optimizer": "sgd"}), "cpu")


@pytest.fixture(scope="module")
def state(setup):
    return trainer_of(setup).train(IDS, [1])[0]


def trainer_of(setup, **speed):
    return Trainer(setup, Speed(**speed))


def assert_same(a, b, tolerance=2e-4):
    torch.testing.assert_close(dict(a), dict(b), atol=tolerance, rtol=tolerance)


def test_the_fast_loop_matches_the_textbook_step_for_step(images, setup, monkeypatch):
    trainer = trainer_of(setup)
    plain = plain_loop(normalised(CifarFiles(images).pixels[:40]), torch.tensor(tiny.CIFAR_LABELS), 4, 2, 16, 1)
    trainer.warm_up(IDS)
    step, steps = trainer._step, []

    def checked(*arguments):
        step(*arguments)
        assert_same(trainer._model.state_dict(), next(plain).state_dict())
        steps.append(len(arguments[0].labels))

    monkeypatch.setattr(trainer, "_step", checked)
    trainer.train(IDS, [1])
    assert steps == [16, 16, 8] * 2


def test_a_grouped_model_is_the_one_that_its_seed_gives_alone(setup, state):
    first, second = trainer_of(setup, group=3).train(IDS, [7, 1])
    assert_same(second, state, 2e-2)  # grouped kernels round differently, which can flip a ReLU
    assert not torch.allclose(first["9.weight"], state["9.weight"], atol=0.05)


def test_margins_do_not_depend_on_the_evaluation_batch(setup, state):
    model = setup.network.load(state)
    one, many = (DeviceData(setup.data, setup.network, setup.device, size).logits(model) for size in (1, 64))
    np.testing.assert_allclose(one, many, atol=1e-5)


def test_half_precision_survives_a_skipped_first_step(small, monkeypatch):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(
        torch.amp, "GradScaler", lambda *a, **k: scaler(*a, init_scale=2.0**40, backoff_factor=2.0**-30, **k)
    )
    trainer = trainer_of(small, precision="float16")
    [trained] = trainer.train(IDS, [1])
    assert trainer._scaler.get_scale() == 2.0**10
    assert all(torch.isfinite(tensor).all() for tensor in trained.values())
    assert trained["1.bias"].abs().max() > 1e-3


def test_compilation_changes_nothing_and_outlasts_torchs_limit_on_recompiling(small, monkeypatch):
    """Each forget set leaves a last batch of another size. The limit is lowered from 8, to need fewer of them."""
    real, graphs = torch.compile, []

    def backend(graph, inputs):  # traced as on a GPU, but without a minute of generating C++
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda function, mode, dynamic: real(function, backend=backend, dynamic=dynamic)
    )
    with torch._dynamo.config.patch(recompile_limit=2):
        for ids in (IDS, IDS[:-1]):
            graphs.clear()
            trainer = trainer_of(small, compile=True)
            trainer.warm_up(ids)
            trainer.train(ids, [2])
            assert_same(trainer.train(ids, [1])[0], trainer_of(small).train(ids, [1])[0])
            assert len(graphs) == 2  # for full batches, and for the last


@pytest.mark.parametrize("message", ["", "\n", "No compiler.\nMore."])
def test_failed_compilation_falls_back_to_plain_steps(small, monkeypatch, message):
    def broken(*arguments):
        raise RuntimeError(message)

    monkeypatch.setattr(torch, "compile", lambda *_, **__: broken)
    trainer = trainer_of(small, compile=True)
    with pytest.warns(StoreWarning, match=r"torch.compile failed \(RuntimeError(: No compiler.)?\)"):
        trainer.warm_up(IDS)
    assert_same(trainer.train(IDS, [1])[0], trainer_of(small).train(IDS, [1])[0])


@needs_cuda
@pytest.mark.parametrize("group", [1, 2])
def test_the_cuda_path_learns_and_evaluates_as_the_cpu_does(images, group):
    setup = Setup(None, images, RecipeChanges(width=16, epochs=60, batch_size=16), "cuda:0")
    trainer = trainer_of(setup, group=group)
    trainer.warm_up(IDS)
    assert trainer.is_compiled
    model = setup.network.load(trainer.train(IDS, [1])[0])
    logits = setup.on_device.logits(model)
    assert (logits.argmax(1) == tiny.CIFAR_LABELS)[:40].mean() > 0.9
    np.testing.assert_allclose(logits, replace(setup, device_name="cpu").on_device.logits(model), atol=1e-3)
