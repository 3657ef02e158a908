import errno
import os

import numpy as np
import pytest

from easydub_store import StoreError, build_store, open_store
from easydub_store.storage.backends import open_backend


def fail_links(monkeypatch, code):
    def link(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "link", link)


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EPERM, errno.ENOTSUP], ids=errno.errorcode.get)
def test_a_disk_without_hard_links_holds_a_store_and_commits_exclusively(monkeypatch, tree, path, code):
    fail_links(monkeypatch, code)
    build_store(tree.root, path).add(tree.margins[1], "mine", 1)
    assert not open_backend(path).create("log/00000002.json", b"a loser's")
    np.testing.assert_array_equal(open_store(path).margins("mine", 1), tree.margins[1])
    assert not list(path.rglob("*.tmp"))


def test_a_failing_disk_is_not_taken_for_one_without_links(monkeypatch, tree, path):
    fail_links(monkeypatch, errno.EIO)
    with pytest.raises(StoreError, match="Input/output error"):
        build_store(tree.root, path)
