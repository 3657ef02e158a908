"""What stays on Dask's workers. The client reaches a real scheduler through a relay that counts its bytes."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from clusters import cluster, distributed
from token_store import token_store, whole_sequences

from easydub_store import StoreError
from easydub_store.query.engine import executors

pytestmark = pytest.mark.slow


@contextmanager
def counted_client(address):
    """A client, and the sizes of what it has been sent."""
    sizes = []

    def forward(source, target, log):
        with suppress(OSError):
            while data := source.recv(2**16):
                log.append(len(data))
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as scheduler:
                for end in (scheduler, self.request):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=forward, args=(self.request, scheduler, []), daemon=True).start()
                forward(scheduler, self.request, sizes)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with distributed.Client(f"tcp://127.0.0.1:{server.server_address[1]}", set_as_default=False) as client:
            yield client, sizes
        server.shutdown()


@pytest.fixture(scope="module")
def client():
    with cluster() as (client, _):
        yield client


@pytest.fixture
def address(client):
    return client.scheduler.address


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Of 60,000 tokens, and of 600,000, whose percentiles take several passes."""
    folder, forgotten = tmp_path_factory.mktemp("tokens"), whole_sequences(7, 3, 50)
    return [token_store(folder / f"{n}", [200] * n, forgotten, n_oracles=12).store for n in (300, 3000)]


@pytest.mark.parametrize("per", ["sample", "sequence"])
def test_what_reaches_the_client_does_not_grow_with_the_samples(address, stores, tmp_path, per):
    received = []
    with counted_client(address) as (client, sizes):
        for store in stores:
            sizes.clear()
            scores, expected = store.klom(per=per, scheduler=client), store.klom(per=per)
            scores.write_per_sample(tmp_path / "out.parquet")
            table = store.table("perfect", per=per, columns="average_p95", rank_by="average_p95", scheduler=client)
            received.append(sum(sizes))
            assert scores.summary.equals(expected.summary)
            assert table.equals(store.table("perfect", per=per, columns="average_p95", rank_by="average_p95"))
            assert pq.read_table(tmp_path / "out.parquet").equals(expected.per_sample)
            assert [file.name for file in tmp_path.iterdir()] == ["out.parquet"]
    assert 0 < received[1] < received[0] + 50_000, "two more passes, where the scores alone are 4,800,000 bytes"


def test_groups_measured_floors_folders_and_errors_are_as_on_threads(client, stores, tmp_path, monkeypatch):
    monkeypatch.setattr(executors, "_COMBINED_AT_ONCE", 2)
    assert stores[1].klom(scheduler=client).summary.equals(stores[1].klom().summary), "combined in several rounds"
    store = stores[0]
    options = {"split": ["forget", "val"], "by": "sequence_id", "floor": "oracles", "n_models": 6, "n_oracles": 6}
    scores, expected = store.klom(**options, scheduler=client), store.klom(**options)
    assert scores.summary.equals(expected.summary)
    scores.write_per_sample(f"{tmp_path}/parts/")
    assert pq.read_table(tmp_path / "parts").equals(expected.per_sample)
    scores.write_per_sample(tmp_path / "out.csv")
    np.testing.assert_array_equal(pyarrow.csv.read_csv(tmp_path / "out.csv")["klom"], expected.per_sample["klom"])
    with pytest.raises(StoreError, match="several values within sequence"):
        store.klom(by="position", per="sequence", scheduler=client)
    with pytest.raises(StoreError, match="Cannot write"):
        scores.write_per_sample("/dev/null/out.parquet")


def test_a_connection_made_from_an_address_is_closed_on_return(client, address, stores):
    clients = partial(client.run_on_scheduler, lambda dask_scheduler: list(dask_scheduler.clients))
    before, scores = clients(), stores[0].klom(scheduler=address)
    assert set(clients()) <= set(before)
    assert scores.per_sample.equals(stores[0].klom().per_sample)


def test_scores_outlive_their_client(address, stores, tmp_path):
    with distributed.Client(address, set_as_default=False) as client:
        scores = stores[0].klom(scheduler=client)
    scores.write_per_sample(tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").equals(stores[0].klom().per_sample)
    assert scores.per_sample.equals(stores[0].klom().per_sample)
