"""An fsspec protocol, counted://, that is the local disk with every read recorded."""

import fsspec
from fsspec.implementations.local import LocalFileSystem


class CountingFileSystem(LocalFileSystem):
    protocol = "counted"
    reads = []  # noqa: RUF012 (shared by every instance)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("counted://"))

    def unstrip_protocol(self, name):
        return f"counted://{name}"

    def cat_file(self, path, start=None, end=None, **options):
        data = super().cat_file(path, start, end, **options)
        self.reads.append((path, len(data)))
        return data


class Counter:
    def __init__(self):
        fsspec.register_implementation("counted", CountingFileSystem, clobber=True)
        self.reads = CountingFileSystem.reads
        self.reads.clear()

    def url(self, path):
        return f"counted://{path}"

    def n_bytes(self, containing=""):
        return sum(size for path, size in self.reads if containing in path)
