"""A repository on the Hugging Face Hub, read at one pinned commit.

HfFileSystem is not used: it reads 5 MiB ahead, spends API quota on every folder, and takes a 429 for "no such file".
"""

import json
import os
import re
from collections.abc import Mapping
from datetime import datetime
from math import inf
from typing import Any
from urllib.parse import quote, unquote

from huggingface_hub import constants, get_token

from easydub_store._base.errors import StoreError
from easydub_store.storage.backends.base import Listed, MissingError, RefusedError, UnreachableError, without_secrets
from easydub_store.storage.backends.retry import reason_in, with_reason
from easydub_store.storage.backends.web import Reply, WebClient

_URL = re.compile(
    r"hf://(?:(?P<kind>dataset|space|model)s/)?(?P<name>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[^/]+))?(?:/(?P<folder>.*))?"
)
_SHA = re.compile(r"[0-9a-f]{40}")
_MAX_REPLY_BYTES = 64 * 2**20


class NoRepositoryError(RefusedError):
    pass


class NoEntryError(MissingError):
    """The Hub itself says that the commit has no such path, which a proxy's or a download server's 404 does not."""


class HubRepo:
    def __init__(self, url: str, token: str | bool | None, endpoint: str | None) -> None:
        match = _URL.fullmatch(url)
        if not match:
            raise StoreError(f"{without_secrets(url)} is not hf://datasets/owner/name[@revision][/folder].")
        self.kind, self.name, self.folder = match["kind"] or "model", match["name"], (match["folder"] or "").strip("/")
        self.revision = unquote(match["revision"] or "main")
        self.url = url[: match.end("revision") if match["revision"] else match.end("name")]
        self.endpoint = (endpoint or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        self._token = token
        self._web = WebClient(self.endpoint, {}, expects_redirects=True)
        self._api = f"{self.endpoint}/api/{self.kind}s/{self.name}"
        self._revisions = f"{self._api}/revision/"
        if token or not _is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
            self.log_in()

    @property
    def token(self) -> str | None:
        return self._web.credentials.get("authorization", "").removeprefix("Bearer ") or None

    def log_in(self) -> None:
        if token := get_token() if self._token in (None, True) else self._token:
            self._web.credentials["authorization"] = f"Bearer {token}"

    def refusal(self, status: int, headers: Mapping[str, str], body: bytes) -> str:
        """The status and the Hub's reason, for a message."""
        reason = reason_in(headers, body)
        return with_reason(status, reason.replace(self.token, "…") if self.token else reason)

    def head(self) -> str:
        """The commit that the revision names now."""
        if _SHA.fullmatch(self.revision):
            return self.revision
        # Without `expand` the reply lists every file.
        reply = self._get(f"{self._revisions}{quote(self.revision, safe='')}?expand=sha", self.url)
        found = _json(reply, self.url)
        if not isinstance(found, dict) or not _SHA.fullmatch(str(found.get("sha"))):
            raise StoreError(f"The Hub gave no commit for {self.url}. Check HF_ENDPOINT.")
        return str(found["sha"])

    def read(self, commit: str, path: str, span: range | None, limit: int) -> Reply:
        prefix = "" if self.kind == "model" else f"{self.kind}s/"
        url = f"{self.endpoint}/{prefix}{self.name}/resolve/{commit}/{quote(path)}"
        return self._get(url, f"{self.url}/{path}", span, limit)

    def entries(self, commit: str, folder: str, recursive: bool = False, dated: bool = False) -> dict[str, Listed]:
        """Dates cut a page from 1,000 entries to 50."""
        where = f"{self.url}/{folder}"
        entries: dict[str, Listed] = {}
        url = f"{self._api}/tree/{commit}{folder and '/' + quote(folder, safe='')}?recursive={str(recursive).lower()}"
        url += "&expand=true" if dated else ""
        while url:
            try:
                reply = self._get(url, where)
                entries |= {item["path"]: _entry(item) for item in _json(reply, where)}
            except NoEntryError:
                if entries:
                    raise
                return {}
            except (KeyError, TypeError, AttributeError, ValueError):
                raise StoreError(f"The Hub's listing of {where} is not in the expected form.") from None
            match = re.search(r'<([^>]+)>;\s*rel="?next', reply.headers.get("link", ""))
            url = str(reply.url.join(match[1])) if match else ""
        return entries

    def _get(self, url: str, where: str, span: range | None = None, limit: int = _MAX_REPLY_BYTES) -> Reply:
        if _is_set("HF_HUB_OFFLINE"):
            raise UnreachableError(f"Cannot reach {where}: HF_HUB_OFFLINE is set.")
        reply = self._web.get(url, where, span, limit)
        if reply.status < 300:
            return reply
        code, is_from_hub = reply.headers.get("x-error-code"), self._web.is_home(reply.url)
        refusal = self.refusal(reply.status, reply.headers, reply.body)
        if code == "RevisionNotFound":
            raise StoreError(f"{self.url} has no revision {self.revision!r}. Check the branch, tag or commit.")
        if code == "GatedRepo":
            raise RefusedError(f"{where} was refused with {refusal}. Accept its terms on the Hub, and {self._login()}.")
        # So as not to give a private name away, the Hub answers a stranger with a bare 401.
        is_hidden = is_from_hub and (reply.status == 401 or (reply.status == 404 and url.startswith(self._revisions)))
        if code == "RepoNotFound" or is_hidden:
            raise NoRepositoryError(
                f"{self.url} does not exist, or is private: {refusal}. Check the name, or {self._login()}."
            )
        if reply.status == 404:
            raise (NoEntryError if code == "EntryNotFound" else MissingError)(f"{where} does not exist.")
        by = "" if is_from_hub else " by the Hub's download server"
        raise RefusedError(f"{where} was refused{by} with {refusal}. Check your access, or {self._login()}.")

    def _login(self) -> str:
        if not self.token and _is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
            return "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, which keeps your token from reads"
        return "run `hf auth login`"


def _is_set(variable: str) -> bool:
    """The client reads its variables once, on import, and a program may set one later."""
    return getattr(constants, variable) or os.environ.get(variable, "").upper() in constants.ENV_VARS_TRUE_VALUES


def _entry(item: dict[str, Any]) -> Listed:
    stamp = f"sha256:{item['lfs']['oid']}" if item.get("lfs") else f"git:{item.get('oid')}"
    date = (item.get("lastCommit") or {}).get("date")
    modified = datetime.fromisoformat(date).timestamp() if date else inf
    return Listed(
        item["path"].rpartition("/")[2], item["type"] == "directory", int(item.get("size", 0)), stamp, modified
    )


def _json(reply: Reply, where: str) -> Any:
    try:
        return json.loads(reply.body)
    except (ValueError, RecursionError):
        raise StoreError(f"The Hub's reply about {where} is not JSON. Check HF_ENDPOINT and any proxy.") from None
