"""public_api.txt is a promise: a release may add lines to it, but never change or remove one."""

import re
from pathlib import Path

import pytest
from public_surface import public_surface

PROMISED = set((Path(__file__).parents[1] / "public_api.txt").read_text().splitlines())


@pytest.fixture(scope="module")
def offered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("surface")
    with pytest.MonkeyPatch.context() as patch:  # the `cache` command is among those that it runs
        patch.setenv("XDG_CACHE_HOME", str(folder))
        return set(public_surface(folder))


def test_every_released_name_flag_and_column_is_still_there(offered):
    made_optional = {re.sub(r"=.*| \(optional\)$", "", line) for line in offered}  # which breaks no caller
    assert sorted(PROMISED - offered - made_optional) == []


def test_nothing_becomes_public_by_accident(offered):
    assert sorted(offered - PROMISED) == [], "if these are meant to last, add them to public_api.txt"
