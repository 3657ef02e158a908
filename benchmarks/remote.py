"""One forget set at 100 models over HTTP, with 50 ms added to each request, against the tests' loopback servers."""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import numpy as np
import zarr
from harness import Report, arguments, time_call

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from servers import StaticServer

from easydub_store import build_store, open_store

FOLDERS = [f"pretrain/{name}" for name in ("retain", "forget_2", "val")]
FOLDERS += [f"oracle/forget_2/{name}" for name in ("retain", "forget", "val")]


def download_raw(url: str) -> None:
    """Only the downloads: the raw tree gets its listing and its scoring for free."""
    files = [f"{url}/margins/cifar10/{folder}/resnet9/id_{k}_epoch_23.npy" for folder in FOLDERS for k in range(100)]
    with httpx2.Client() as client, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda file: client.get(file).raise_for_status(), files))


def main() -> None:
    tree, report = arguments(__doc__).tree, Report()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        root = Path(folder)
        (root / "tree").symlink_to(tree.absolute())
        local = build_store(tree, root / "store", forget_set=2)
        server = StaticServer(root)
        server.delay = 0.05
        segments = [f"{server.url}/{path.relative_to(root)}" for path in root.glob("store/segments/*/*.zarr")]

        def score() -> None:
            os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=folder)  # cold, but paying to fill the cache
            scores = open_store(f"{server.url}/store").klom(forget_set=2, n_models=100)
            assert scores.summary.equals(expected)

        def read_with_zarr() -> None:
            for segment in segments:
                assert not np.isnan(zarr.open_group(segment, mode="r", zarr_format=3)["margins"][:100]).any()

        expected = local.klom(forget_set=2, n_models=100).summary
        ours = time_call(score)
        report.speedup(
            "KLOM from a store, against 8 parallel downloads of the raw files",
            time_call(lambda: download_raw(f"{server.url}/tree"), 3),
            ours,
            3,
        )
        report.speedup("the same, against zarr-python only reading those margins", time_call(read_with_zarr, 3), ours)
    report.exit()


if __name__ == "__main__":
    main()
