"""Devices. CUDA here is the simulated card of tests/support/fake_cuda.py, and no real GPU."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import tiny
from fake_cuda import fake_cuda
from tiny import FORGET, models
from torch import nn

from easydub_store import open_store, train_models
from easydub_store.train import data
from easydub_store.train.baselines import BASELINES
from easydub_store.train.device import Split
from easydub_store.train.loop import Speed, Trainer
from easydub_store.train.networks import ResNet9
from easydub_store.train.recipe import RecipeChanges
from easydub_store.train.setup import Setup

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*pin_memory")]


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x + torch.ones(3),
        lambda x: np.asarray(x),
        lambda x: torch.ones(3)[x.long()],
        lambda x: nn.Linear(3, 1)(x),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.randperm(3, device=x.device, generator=torch.Generator()),
    ],
)
def test_the_simulated_card_refuses_what_cuda_refuses(wrong):
    wrong(torch.ones(3))
    with fake_cuda(), pytest.raises((RuntimeError, TypeError), match="cuda"):
        wrong(torch.ones(3, device="cuda"))


def waits_in(card, work):
    before = card.waits.total()
    work()
    return card.waits.total() - before


def test_no_step_of_resnet9_waits_for_the_card_in_float16_with_fused_sgd(images):
    with fake_cuda() as card:
        trainer = Trainer(Setup(None, images, RecipeChanges(width=2, epochs=1, batch_size=8)), Speed(group=2))
        few, many = (waits_in(card, lambda n=n: trainer.train(np.arange(n), [0, 1])) for n in (8, 24))
    assert 0 < few == many  # the weights go there and back
    assert card.calls["_amp_update_scale_"] == card.calls["_fused_sgd_"] == 4


@pytest.mark.parametrize(("in_memory", "on_card"), [(2**30, 2**30), (0, 2**30), (2**30, 1000), (0, 1000)])
def test_wherever_the_data_fits_no_step_waits_and_the_model_is_the_cpus(monkeypatch, in_memory, on_card):
    """The inputs take 1,248 bytes."""
    settings, reads = {"epochs": 2, "batch_size": 8, "loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))}, []
    [expected] = Trainer(Setup(tiny.network, tiny.data, RecipeChanges(settings)), Speed()).train(np.arange(40), [0])
    monkeypatch.setattr(data, "_MOST_BYTES_IN_MEMORY", in_memory)
    with fake_cuda(on_card) as card:
        trainer, stream = Trainer(Setup(tiny.network, tiny.data, RecipeChanges(settings)), Speed()), data.OwnData.stream
        monkeypatch.setattr(data.OwnData, "stream", lambda *given: reads.append(1) or stream(*given))
        torch.testing.assert_close(trainer.train(np.arange(40), [0])[0], expected)
        few, many = (waits_in(card, lambda n=n: trainer.train(np.arange(n), [0])) for n in (8, 24))
    assert 0 < few == many
    assert bool(reads) == (on_card == 1000)


@pytest.mark.parametrize("name", BASELINES)
def test_no_step_of_a_baseline_waits_for_the_card(name):
    with fake_cuda() as card:
        on_device, model = Setup(tiny.network, tiny.data).on_device, tiny.network().cuda()
        supplied = {
            "bad_teacher": {"network": lambda: tiny.network().cuda()},
            "oracle_matching": {"targets": torch.zeros(52, 3, device="cuda")},
        }
        settings = {"batch_size": 4} | ({} if name == "ssd" else {"epochs": 1, **supplied.get(name, {})})

        def run(n_retained, n_forgotten):
            splits = Split(on_device, np.arange(n_retained)), Split(on_device, 39 - np.arange(n_forgotten))
            return waits_in(card, lambda: list(BASELINES[name](model, *splits, **settings) or ()))

        assert run(8, 4) == run(28, 12)


class Caching(nn.Linear):
    """It keeps a tensor that `Module.to` does not move, and it needs CUDA."""

    def __init__(self):
        super().__init__(6, 3)
        self.scale = None

    def forward(self, inputs):
        assert inputs.is_cuda
        self.scale = torch.ones(6, device=inputs.device) if self.scale is None else self.scale
        return super().forward(self.scale * inputs)


def test_a_whole_study_runs_on_the_card_with_a_network_that_never_runs_on_the_cpu(path):
    own = {"network": Caching, "data": tiny.data}
    with fake_cuda():
        store = train_models(path, None, 1, epochs=1, precision="float16", **own)
        train_models(path, store.add_forget_set(FORGET), 1, **own)
        store.unlearn("bad_teacher", 1, 1, keep_checkpoints=True, **own)
        store.unlearn("oracle_matching", 1, 1, start_from="bad_teacher", **own)
    assert open_store(path).sql("SELECT device, count(*) FROM models GROUP BY 1").fetchall() == [("Fake GPU", 4)]


def test_a_gpu_that_is_listed_but_does_not_start_is_explained(run, path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: (_ for _ in ()).throw(RuntimeError("Old driver.")))
    message = run.error("train", path, "--forget-set", "none", "--n-models", 1, *tiny.FLAGS)
    assert "Old driver" in message
    assert "--device cpu" in message
    assert not path.exists()


def test_resnet9_is_not_given_channels_last_images_on_a_mac():
    class OnMps(torch.Tensor):
        device = torch.device("mps")

    images = torch.rand(2, 3, 12, 12).contiguous(memory_format=torch.channels_last)
    assert not ResNet9().arrange(images).is_contiguous()
    assert ResNet9().arrange(images.as_subclass(OnMps)).is_contiguous()


def watched(before_forward):
    def network():
        model = tiny.network()
        model.register_forward_pre_hook(lambda model, inputs: before_forward(model, inputs[0]))
        return model

    return {"network": network, "data": tiny.data}


def test_evaluation_takes_no_more_rows_than_training_and_fewer_if_memory_runs_out(base):
    sizes = []

    def limited(model, inputs):
        sizes.append(len(inputs))
        if not model.training and len(inputs) > 7:
            raise torch.OutOfMemoryError

    expected = np.asarray(open_store(base).margins("oracle", 1))[:1]
    open_store(base).remove("oracle")
    np.testing.assert_allclose(
        train_models(base, 1, 1, seed=0, **watched(limited)).margins("oracle", 1), expected, 1e-4
    )
    assert max(sizes) == 20


def precisions():
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision


@pytest.fixture
def default_precision_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.parametrize("switches", ["default", "old", "new"])
def test_evaluation_is_in_true_float32_whichever_switches_a_program_uses(base, switches, default_precision_afterwards):
    if switches == "old":
        torch.set_float32_matmul_precision("high")
    if switches == "new":
        torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.rnn.fp32_precision = "tf32", "ieee"
    before, seen = precisions(), {True: set(), False: set()}

    def note(model, inputs):
        if switches != "new":
            with torch.backends.cudnn.flags(enabled=False):  # which reads the old switch
                assert torch.backends.cuda.matmul.allow_tf32 in (True, False)
        seen[not model.training and len(inputs) > 7].add(precisions())

    train_models(base, 1, 1, seed=3, **watched(note))
    assert len(models(base, "oracle")) == 4
    assert seen[True]
    assert not any("tf32" in each for each in seen[True])
    assert seen[False] == {before} == {precisions()}
