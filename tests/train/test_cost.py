"""A method's cost is the work that it does. Retraining here is three epochs on the 35 retained samples."""

import copy

import pytest

torch = pytest.importorskip("torch")

import tiny
from tiny import OWN, models
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy

from easydub_store import StoreWarning, open_store
from easydub_store.train.device import DeviceData
from easydub_store.train.method import WorkMeter

pytestmark = pytest.mark.slow


def descend(model, batches):
    for inputs, labels in batches:
        cross_entropy(model(inputs), labels).backward()


def fetched_each_time(model, retain, forget):
    for _ in range(10):
        descend(model, retain.batches(8))


def saved_batches(model, retain, forget):
    descend(model, 10 * list(retain.batches(8)))


def forward_only(model, retain, forget):
    for inputs, _ in retain.batches(8):
        model(inputs)


def fetched_and_unused(model, retain, forget):
    list(retain.batches(8))


def with_a_teacher(model, retain, forget):
    forward_only(copy.deepcopy(model).requires_grad_(False), retain, forget)
    descend(model, retain.batches(8))


def a_network_of_its_own(model, retain, forget):
    descend(tiny.network(), retain.batches(8))


def a_supplied_network(model, retain, forget, network):
    descend(network(), retain.batches(8))


def only_the_head(model, retain, forget):
    for inputs, labels in retain.batches(8):
        with torch.no_grad():
            features = model[:3](inputs)
        descend(model[3], [(features, labels)])


def gradients_of_each_sample(model, retain, forget):
    def loss(weights, sample, label):
        return cross_entropy(functional_call(model, weights, sample[None]), label[None])

    for inputs, labels in retain.batches(8):
        vmap(grad(loss), (None, 0, 0))(dict(model.eval().named_parameters()), inputs, labels)


@pytest.mark.parametrize(
    ("method", "epochs"),
    [
        (fetched_each_time, 10),
        (saved_batches, 10),
        (forward_only, 1 / 3),
        (fetched_and_unused, 0),
        (with_a_teacher, 4 / 3),
        (a_network_of_its_own, 1),
        (a_supplied_network, 1),
        (only_the_head, (6 * 8 + 3 * 8 * 3) / (3 * (6 * 8 + 8 * 3))),
        (gradients_of_each_sample, 1),
    ],
)
def test_cost_is_the_work_done_however_the_samples_were_fetched(base, method, epochs):
    open_store(base).unlearn(method, 1, 1, name="mine", **OWN)
    assert [(row["cost"], row["cost_basis"]) for row in models(base, "mine")] == [(pytest.approx(epochs / 3), "work")]


def test_a_given_cost_takes_the_place_of_the_count_and_is_shared_among_the_epochs(base):
    open_store(base).unlearn("finetune", 1, 1, epoch=[0, 3], cost=2, **OWN)
    assert [(row["cost"], row["cost_basis"]) for row in models(base, "finetune")] == [(0.5, "given"), (2, "given")]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(4, 6, 3, stride=2, groups=2), (5, 4, 9, 9)),
        (nn.LSTM(4, 6, batch_first=True), (5, 3, 4)),
        (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (5, 1, 8)),
    ],
)
def test_a_layers_work_is_its_weights_times_the_places_where_they_are_used(layer, shape):
    places = 5 * {nn.Conv2d: 4 * 4, nn.LSTM: 3}.get(type(layer), 1)
    expected = places * sum(weight.numel() for weight in layer.parameters() if weight.ndim > 1)
    meter = WorkMeter()
    with meter.counting(), torch.no_grad():
        layer.eval()(torch.zeros(shape))
    layer(torch.zeros(shape))  # which is no longer counted
    assert meter.done == expected


def test_costs_from_before_work_was_counted_are_left_out_beside_newer_ones(base, monkeypatch):
    store, finish = open_store(base), DeviceData.finish

    def as_release_0_1(self, model, key, facts, keep_checkpoint):
        return finish(self, model, key, facts | {"cost_basis": None}, keep_checkpoint)

    def costs():
        table = {row["method"]: row["cost"] for row in store.table(columns="cost", rank_by="cost").to_pylist()}
        in_sql = dict(store.sql("SELECT method, cost FROM ensembles").fetchall())
        assert table["finetune"] == pytest.approx(in_sql["finetune"])
        return table["finetune"], table["retrain"]

    with monkeypatch.context() as patch:
        patch.setattr(DeviceData, "finish", as_release_0_1)
        for method in ("finetune", "retrain"):
            store.unlearn(method, 1, 2, **OWN)
    assert costs() == pytest.approx((5 / 3, 1))
    store.unlearn("ascent", 1, 2, **OWN)
    with pytest.warns(StoreWarning, match="left empty beside newer ones"):
        assert costs() == (None, 1)
