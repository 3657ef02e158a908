"""Runs a command in a process of its own, with one fault at the Nth write that it makes to a store."""

import errno
import multiprocessing
import os
import resource
import signal
import sys
import threading
from typing import NamedTuple

from click.testing import CliRunner
from servers import RESET, Reply

from easydub_store.cli import cli
from easydub_store.storage.backends import retry

FAULTS = KILL, FULL_DISK, LOST_REPLY = "SIGKILL", "full disk", "lost reply"

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    ["pytest", "s3fs", "torch._dynamo", "pandas"]
    + [f"easydub_store.{name}" for name in ("cli", "changes", "export.card", "maintenance.copy", "train.run")]
)


class Outcome(NamedTuple):
    status: int
    output: str
    writes: list  # for each, whether it is the one that makes a version


class DiskFault:
    """Sees each call that changes the folder, just before it is made."""

    def __init__(self, folder, fault, point):
        self._folder, self._fault, self._point = folder, fault, point
        self._lock, self._is_inside = threading.RLock(), False
        self.writes = []

    def __call__(self, event, arguments):
        is_write = event in ("os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir") or (
            event == "open" and arguments[2] & os.O_CREAT
        )
        if not is_write or not str(arguments[0]).startswith(self._folder):
            return
        with self._lock:
            if not self._is_inside:
                self.writes.append(event == "os.link")
                if self._point and len(self.writes) >= self._point:
                    self._strike(event, arguments, is_first=len(self.writes) == self._point)

    def _strike(self, event, arguments, is_first):
        if self._fault == KILL:
            os.kill(os.getpid(), signal.SIGKILL)
        elif self._fault == FULL_DISK:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))  # a file opens, and its write fails part of the way
            if event != "open" and (is_first or event in ("os.mkdir", "os.link")):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        elif is_first:  # NFS sends the request again, which then meets its own effect
            self._is_inside = True
            try:
                if event == "open":
                    os.close(os.open(arguments[0], arguments[2]))
                else:
                    getattr(os, event[3:])(*arguments[: 2 if event in ("os.rename", "os.link") else 1])
            finally:
                self._is_inside = False


def _child(arguments, environment, disk_fault, pipe):
    os.environ.clear()
    os.environ |= environment
    retry.FIRST_BACKOFF = 0.001
    if hook := disk_fault and DiskFault(*disk_fault):
        sys.addaudithook(hook)
    result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    pipe.send(Outcome(result.exit_code, result.output, hook.writes if hook else []))


def _run(arguments, disk_fault=None, started=lambda process: None):
    reading, writing = _processes.Pipe(duplex=False)
    process = _processes.Process(target=_child, args=(list(map(str, arguments)), dict(os.environ), disk_fault, writing))
    process.start()
    started(process)
    writing.close()
    try:
        assert reading.poll(120), "the command hangs"
        return reading.recv()
    except EOFError:
        process.join()
        assert process.exitcode == -signal.SIGKILL, "the command ended with a traceback"
        return Outcome(process.exitcode, "", [])
    finally:
        process.kill()
        process.join()


def run_on_disk(arguments, folder, fault=None, point=None):
    return _run(arguments, (folder, fault, point))


def run_on_s3(arguments, relay, fault=None, point=None):
    writes, running, lock = [], [], threading.Lock()

    def strike(request, answer):
        if request.method in ("GET", "HEAD"):
            return answer(request)
        with lock:
            writes.append("if-none-match" in request.headers and "/log/" in request.path)
            number = len(writes)
        if fault == FULL_DISK and number >= point and request.method == "PUT":
            return Reply(507, b"<Error><Code>StorageFull</Code><Message>No space left</Message></Error>")
        reply = answer(request)
        if number == point and fault == KILL:
            running[0].kill()
        return RESET if number == point and fault != FULL_DISK else reply

    relay.fault = strike
    try:
        return _run(arguments, started=running.append)._replace(writes=writes)
    finally:
        relay.fault = None
