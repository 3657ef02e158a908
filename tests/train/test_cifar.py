"""CIFAR-10's files in each form that people have them, with synthetic pixels."""

import hashlib
import io
import pickle
import tarfile

import numpy as np
import pytest
from trap import Trap

pytest.importorskip("torch")

from easydub_store import StoreError
from easydub_store.train import cifar

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def loaded(images):
    return cifar.CifarFiles(images)


def batches(loaded, as_pickles):
    files = {}
    for name, rows in {"data_batch_2": slice(25, 40), "test_batch": slice(40, None), "data_batch_1": slice(25)}.items():
        pixels, labels = loaded.pixels[rows].reshape(-1, 3072), loaded.labels[rows]
        if as_pickles:
            files[f"cifar-10-batches-py/{name}"] = pickle.dumps({"data": pixels, "labels": labels.tolist()}, 4)
        else:
            files[f"cifar-10-batches-bin/{name}.bin"] = np.column_stack([labels.astype(np.uint8), pixels]).tobytes()
    return files


@pytest.mark.parametrize("as_pickles", [False, True])
def test_every_form_of_cifar_gives_the_same_images(loaded, web, tmp_path, monkeypatch, as_pickles):
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        for name, content in batches(loaded, as_pickles).items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content)
    monkeypatch.setattr(cifar, "ARCHIVE_URL", web.url_of(tmp_path / "cifar.tar.gz"))
    with pytest.raises(StoreError, match="wrong checksum"):
        cifar.CifarFiles(None)
    monkeypatch.setattr(cifar, "ARCHIVE_MD5", hashlib.md5((tmp_path / "cifar.tar.gz").read_bytes()).hexdigest())
    for source in (None, None, tmp_path, (tmp_path / name).parent, tmp_path / "cifar.tar.gz"):
        again = cifar.CifarFiles(source)
        assert (again.n_train, again.labels.tolist()) == (40, loaded.labels.tolist())
        np.testing.assert_array_equal(again.pixels, loaded.pixels)
    assert len(web.log) == 2


def test_bad_data_is_explained(run, resnet, loaded, tmp_path):
    command = ["train", resnet, "--forget-set", 1, "--n-models", 1, "--data", tmp_path]
    assert "no training and test images" in run.error(*command)
    np.savez(tmp_path / "train.npz", images=loaded.pixels[:40][::-1], labels=loaded.labels[:40][::-1])
    np.savez(tmp_path / "test.npz", images=loaded.pixels[40:], labels=loaded.labels[40:])
    assert "in another order" in run.error(*command)
    np.savez(tmp_path / "train.npz", images=loaded.pixels[:40], labels=loaded.labels[:40])
    np.savez(tmp_path / "test.npz", images=loaded.pixels[:10], labels=loaded.labels[:10])
    assert "Its validation set is another" in run.error(*command)
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps(Trap(tmp_path / "trap")))
    assert "never loaded" in run.error(*command)
    assert not (tmp_path / "trap").exists()
    assert "no device 'cuda:99'" in run.error(*command, "--device", "cuda:99")
    assert "--n-train is 7" in run.error(*command, "--n-train", 7)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data_batch_2.bin": bytes(3073)}, "comes without data_batch_1"),
        ({"data_batch_1.bin": bytes(3000)}, "does not hold 32 × 32"),
        ({"cifar-10-binary.tar.gz": bytes(range(256))}, "is not a .tar.gz archive"),
    ],
)
def test_a_partial_download_is_refused(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(StoreError, match=message):
        cifar.CifarFiles(tmp_path)


def test_too_few_images_or_images_out_of_order_are_refused(loaded, images, tmp_path):
    with pytest.raises(StoreError, match="has 40 train images, but 41 are needed"):
        cifar.CifarFiles(images, 41)
    np.savez(tmp_path / "train.npz", images=loaded.pixels[:2], labels=loaded.labels[:2], indices=[1, 0])
    with pytest.raises(StoreError, match="do not count up from 0"):
        cifar.CifarFiles(tmp_path)
