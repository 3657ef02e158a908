"""`verify` of a whole store, beside the least that it could do: hashing each file."""

import sys
import tempfile
from pathlib import Path

from harness import COMMAND, Report, arguments, run_process

from easydub_store import build_store

HASH_EVERY_FILE = """
import hashlib, pathlib, sys
for path in pathlib.Path(sys.argv[1]).rglob("*"):
    path.is_file() and hashlib.sha256(path.read_bytes())
"""


def main() -> None:
    options, report = arguments(__doc__), Report()
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "easydub.store")
        build_store(options.tree, store)
        hashing = run_process([sys.executable, "-c", HASH_EVERY_FILE, store], 3)
        checking = run_process([*COMMAND, "verify", store], 3)
        report.slowdown("`verify`, time against hashing each file", checking.seconds, hashing.seconds, 2)
        against = run_process([*COMMAND, "verify", store, "--against", options.tree])
        report.row("`verify --against`, peak memory", against.megabytes, " MB", f"{against.seconds:.3g} s", most=600)
    report.exit()


if __name__ == "__main__":
    main()
