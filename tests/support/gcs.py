"""A stand-in Google Cloud Storage with one bucket, and the routes of its JSON API that gcsfs uses."""

import json
import re
import threading
from datetime import UTC, datetime

from hub import as_json
from servers import Reply, Server, file_reply

BUCKET = "bucket"


def gcs_error(status, message):
    return as_json({"error": {"code": status, "message": message}}, status)


class Gcs(Server):
    def __init__(self, folder):
        self.folder, self.lock = folder, threading.Lock()
        self.objects, self.generation = {}, 0
        super().__init__()

    def answer(self, request):
        route = re.fullmatch(rf"(?:/download|/upload)?/storage/v1/b/{BUCKET}/o/?(.*)", request.path)
        with self.lock:
            if route and not route[1]:
                return self.upload(request) if request.method == "POST" else self.listing(request.query)
            if not route or route[1] not in self.objects:
                return gcs_error(404, "Not Found")
            if request.method == "DELETE":
                del self.objects[route[1]]
                return Reply(204)
            found = self.objects[route[1]]
        is_download = request.query.get("alt") == "media"
        return file_reply(request, self.folder / found["generation"]) if is_download else as_json(found)

    def upload(self, request):
        _, description, rest = request.body.split(b"\n\n", 2)
        name = json.loads(description.partition(b"\n")[0])["name"]
        if request.query.get("ifGenerationMatch") == "0" and name in self.objects:
            return gcs_error(412, "At least one of the pre-conditions you specified did not hold.")
        self.generation += 1
        size = (self.folder / str(self.generation)).write_bytes(rest.rpartition(b"\n--")[0])
        now, generation = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"), str(self.generation)
        self.objects[name] = {
            "name": name,
            "size": str(size),
            "generation": generation,
            "etag": generation,
            "updated": now,
        }
        return as_json(self.objects[name])

    def listing(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in sorted(name for name in self.objects if name.startswith(prefix)):
            child, is_deeper, _ = name.removeprefix(prefix).partition("/")
            if is_deeper and query.get("delimiter"):
                folders.add(f"{prefix}{child}/")
            else:
                items.append(self.objects[name])
        return as_json({"kind": "storage#objects", "items": items, "prefixes": sorted(folders)})
