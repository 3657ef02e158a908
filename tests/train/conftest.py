import shutil

import pytest
from trees import synthetic_images

from easydub_store import train_models


@pytest.fixture(scope="session")
def own_path(tmp_path_factory):
    """Three pretrain models and three oracles of the tiny network."""
    from tiny import FORGET, OWN

    path = tmp_path_factory.mktemp("own") / "own.store"
    store = train_models(path, None, 3, seed=0, epochs=3, batch_size=20, recipe={"learning_rate": 0.05}, **OWN)
    store.add_forget_set(FORGET)
    train_models(path, 1, 3, seed=0, **OWN)
    return path


@pytest.fixture
def base(own_path, path):
    return shutil.copytree(own_path, path)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    from tiny import CIFAR_LABELS

    return synthetic_images(tmp_path_factory.mktemp("cifar") / "images", CIFAR_LABELS, 40)


@pytest.fixture(scope="session")
def resnet_path(images):
    """Two pretrain models and two oracles of a narrow ResNet9."""
    from tiny import FORGET

    path = images.with_name("resnet.store")
    train_models(path, None, 2, seed=0, data=images, width=2, epochs=2, batch_size=20).add_forget_set(FORGET)
    train_models(path, 1, 2, seed=0, data=images)
    return path


@pytest.fixture
def resnet(resnet_path, path):
    return shutil.copytree(resnet_path, path)
