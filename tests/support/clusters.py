"""A real Dask scheduler and real worker processes, on loopback."""

import subprocess
import sys
from contextlib import contextmanager

import pytest
from places import free_ports

distributed = pytest.importorskip("distributed")


@contextmanager
def cluster(n_workers=2, launch=("-m", "dask")):
    [port] = free_ports(1)
    address, loopback = (
        f"tcp://127.0.0.1:{port}",
        ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )
    commands = [["-m", "dask", "scheduler", "--port", str(port), *loopback]]
    commands += [[*launch, "worker", address, "--nthreads", "1", "--no-nanny", *loopback]] * n_workers
    processes = [subprocess.Popen([sys.executable, *command], stderr=subprocess.DEVNULL) for command in commands]
    try:
        with distributed.Client(address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(n_workers, timeout=60)
            yield client, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()
