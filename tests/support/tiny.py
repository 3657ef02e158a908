"""A synthetic dataset and a network that train in milliseconds. `tiny:network` and `tiny:data` name them."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from easydub_store import open_store

N_TRAIN, N_VAL, N_CLASSES = 40, 12, 3
FORGET = [31, 4, 17, 8, 22]
LABELS = torch.arange(N_TRAIN + N_VAL) % N_CLASSES
INPUTS = torch.tensor(np.random.default_rng(0).normal(size=(N_TRAIN + N_VAL, 6)), dtype=torch.float32)
INPUTS[torch.arange(len(LABELS)), LABELS] += 2
CIFAR_LABELS = np.r_[6, 9, 9, 4, 1, 1, 2, 7, 8, 3, np.arange(40) % 10]  # they begin as CIFAR-10's do


def data(inputs=INPUTS, labels=LABELS):
    return TensorDataset(inputs[:N_TRAIN], labels[:N_TRAIN]), TensorDataset(inputs[N_TRAIN:], labels[N_TRAIN:])


def network(hidden=8, n_outputs=N_CLASSES):
    return nn.Sequential(nn.Linear(6, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, n_outputs))


OWN = {"network": network, "data": data}
FLAGS = ("--network", "tiny:network", "--data", "tiny:data")


def models(path, method):
    rows = open_store(path).sql("FROM models WHERE method = ? ORDER BY model_id, epoch", [method])
    return rows.to_arrow_table().to_pylist()


def seeds(path, method="oracle"):
    return [row["seed"] for row in models(path, method)]


def checkpoint(path, method, model_id=0):
    return torch.load(path / models(path, method)[model_id]["checkpoint"], weights_only=True)


def files(path):
    return sorted(path.rglob("*"))
