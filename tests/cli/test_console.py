import subprocess
from pathlib import Path

import pytest
from project import COMMAND

FULL_DISK = Path("/dev/full")


@pytest.mark.skipif(not FULL_DISK.exists(), reason="this system has no /dev/full")
@pytest.mark.parametrize("words", [["klom"], ["table", "--format", "csv"], ["info", "--help"]], ids=" ".join)
def test_printing_to_a_full_disk_is_one_plain_line(demo_path, words):
    with FULL_DISK.open("w") as full:
        done = subprocess.run([*COMMAND, *words, demo_path, "-q"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert (
        done.stderr == "Error: Cannot write the output: No space left on device. Free some space, or write elsewhere.\n"
    )
