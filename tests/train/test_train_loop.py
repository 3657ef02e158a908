"""The network, the fast loop and the unlearning methods, on synthetic images."""

import copy

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from textbook import normalised, plain_loop
from torch.nn.functional import cross_entropy
from trees import synthetic_images

from easydub_store import StoreWarning
from easydub_store.train import methods
from easydub_store.train.cifar import load_images
from easydub_store.train.device import DeviceData
from easydub_store.train.loop import Speed, Trainer
from easydub_store.train.recipe import Recipe
from easydub_store.train.resnet9 import from_state, resnet9

pytestmark = pytest.mark.slow
RECIPE, IDS = Recipe().changed(width=4, epochs=2, batch_size=32), np.arange(80)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return load_images(synthetic_images(tmp_path_factory.mktemp("loop") / "images", np.arange(100) % 10, 80))


@pytest.fixture(scope="module")
def data(images):
    return DeviceData(images, "cpu")


@pytest.fixture(scope="module")
def state(data):
    return Trainer(data, RECIPE, 10, Speed()).train(IDS, [1])[0]


def assert_same(a, b, tolerance=2e-4):
    assert a.keys() == b.keys()
    for key in a:
        torch.testing.assert_close(a[key].cpu(), b[key].cpu(), atol=tolerance, rtol=tolerance)


def test_the_network_is_the_published_one():
    model, blocks = resnet9(), ["0", "1", "2.module.0", "2.module.1", "3", "5.module.0", "5.module.1", "6"]
    names = [
        "0.weight",
        *(f"1.{name}" for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")),
    ]
    assert list(model.state_dict()) == [*(f"{block}.{name}" for block in blocks for name in names), "9.weight"]
    assert sum(parameter.numel() for parameter in model.parameters()) == 2_274_880
    assert model[:7](torch.zeros(2, 3, 32, 32)).shape == (2, 128, 6, 6)


def test_the_fast_loop_matches_the_textbook_step_for_step(images, data, monkeypatch):
    trainer, plain = (
        Trainer(data, RECIPE, 10, Speed()),
        plain_loop(normalised(images.pixels[:80]), data.labels, 4, 2, 32, 1),
    )
    trainer.warm_up(IDS)
    step, steps = trainer._step, []

    def checked(*arguments):
        step(*arguments)
        assert_same(trainer._model.state_dict(), next(plain).state_dict())
        steps.append(len(arguments[0]))

    monkeypatch.setattr(trainer, "_step", checked)
    trainer.train(IDS, [1])
    assert steps == [32, 32, 16] * 2


def test_a_grouped_model_is_the_one_that_its_seed_gives_alone(data, state):
    first, second = Trainer(data, RECIPE, 10, Speed(group=3)).train(IDS, [7, 1])
    assert_same(second, state, 2e-2)  # grouped kernels round differently, which can flip a ReLU
    assert not torch.allclose(first["9.weight"], state["9.weight"], atol=0.05)


def test_margins_do_not_depend_on_the_evaluation_batch(data, state):
    np.testing.assert_allclose(data.logits(from_state(state), 1), data.logits(from_state(state), 64), atol=1e-5)


def test_half_precision_survives_a_skipped_first_step(data, monkeypatch):
    scaler, scalers = torch.amp.GradScaler, []
    monkeypatch.setattr(
        torch.amp,
        "GradScaler",
        lambda *a, **k: scalers.append(scaler(*a, init_scale=2.0**40, backoff_factor=2.0**-30, **k)) or scalers[-1],
    )
    [trained] = Trainer(data, RECIPE, 10, Speed(half=True)).train(IDS[:64], [1])
    assert scalers[-1].get_scale() == 2.0**10
    assert all(torch.isfinite(tensor).all() for tensor in trained.values())
    assert trained["0.1.bias"].abs().max() > 1e-3


def test_compilation_changes_nothing(data, state, monkeypatch):
    real = torch.compile  # traced as on a GPU, but without a minute of generating C++
    monkeypatch.setattr(
        torch, "compile", lambda function, mode, dynamic: real(function, backend="aot_eager", dynamic=dynamic)
    )
    trainer = Trainer(data, RECIPE, 10, Speed(compile=True))
    trainer.warm_up(IDS)
    assert trainer.is_compiled
    trainer.train(IDS, [2])
    assert_same(trainer.train(IDS, [1])[0], state)


def test_failed_compilation_falls_back_to_plain_steps(data, state, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_: 1 / 0)
    trainer = Trainer(data, RECIPE, 10, Speed(compile=True))
    with pytest.warns(StoreWarning, match="torch.compile failed"):
        trainer.warm_up(IDS)
    assert_same(trainer.train(IDS, [1])[0], state)


@needs_cuda
@pytest.mark.parametrize("group", [1, 2])
def test_the_cuda_path_learns_and_evaluates_as_the_cpu_does(images, data, group):
    on_gpu = DeviceData(images, "cuda:0")
    trainer = Trainer(on_gpu, RECIPE.changed(width=16, epochs=60), 10, Speed(group=group))
    trainer.warm_up(IDS)
    assert trainer.is_compiled
    [trained] = trainer.train(IDS, [1])
    logits = on_gpu.logits(from_state(trained))
    assert (logits[:80].argmax(1) == images.labels[:80]).mean() > 0.9
    np.testing.assert_allclose(logits, data.logits(from_state(trained)), atol=1e-3)


def gradient(model, loss):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def move(model, step):
    torch.nn.utils.vector_to_parameters(weights(model) + step, model.parameters())


@pytest.mark.parametrize("name", methods.METHODS)
def test_each_method_moves_the_weights_as_defined(data, state, name):
    """One epoch in whole-split batches, worked by hand from the gradients."""
    model, expected, teacher = from_state(state), from_state(state), from_state(state).eval()
    retain, forget = data.batch(torch.arange(60)), data.batch(torch.arange(60, 80))

    def slope(batch):
        return gradient(expected, cross_entropy(expected(batch[0]), batch[1]))

    def distance(logits, images):
        target = (teacher(images).detach() / 4).softmax(1)
        return 16 * (target * (target.log() - (logits / 4).log_softmax(1))).sum(1).mean()

    settings = (
        {"forget_batch_size": 20}
        if name in ("scrub", "ascent_descent")
        else {"clip": 0.1, "noise": 0}
        if "noisy" in name
        else {}
    )
    if name == "noisy_descent":
        move(expected, -0.1 * 0.1 * torch.nn.functional.normalize(slope(retain), dim=0))
    if name == "finetune":
        move(expected, -0.1 * (slope(retain) + 5e-4 * weights(expected)))
    if name.startswith("ascent"):
        move(expected, 0.1 * slope(forget))
    if name == "ascent_descent":
        move(expected, -0.1 * slope(retain))
    if name == "scrub":
        velocity = gradient(expected, -distance(expected(forget[0]), forget[0])) + 5e-4 * weights(expected)
        move(expected, -0.1 * velocity)
        logits = expected(retain[0])
        loss = 0.99 * cross_entropy(logits, retain[1]) + 0.1 * distance(logits, retain[0])
        move(expected, -0.1 * (0.9 * velocity + gradient(expected, loss) + 5e-4 * weights(expected)))
    splits = methods.Samples(data, IDS[:60]), methods.Samples(data, IDS[60:])
    assert len(list(methods.METHODS[name](model, *splits, epochs=1, lr=0.1, batch_size=60, **settings))) == 1
    assert (weights(model) - weights(teacher)).abs().max() > 5e-4
    torch.testing.assert_close(weights(model), weights(expected), atol=2e-5, rtol=0)


def test_noisy_descent_adds_noise_of_its_stated_size(data, state):
    quiet, splits = from_state(state), (methods.Samples(data, IDS), None)
    noisy = copy.deepcopy(quiet)
    torch.manual_seed(0)
    for model, noise in ((quiet, 0), (noisy, 0.5)):
        list(methods.noisy_descent(model, *splits, epochs=1, lr=0.1, noise=noise))
    assert (weights(noisy) - weights(quiet)).std().item() == pytest.approx(0.05, rel=0.05)
