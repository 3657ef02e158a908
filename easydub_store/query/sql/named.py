"""The named queries of queries/. Each file opens with its purpose, then one line for each parameter."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from easydub_store._base.bundled import bundled_folder
from easydub_store._base.errors import StoreError
from easydub_store._base.wording import some


class NamedQuery(NamedTuple):
    name: str
    purpose: str
    defaults: dict[str, str | None]  # None where the parameter is required
    text: str

    @property
    def usage(self) -> str:
        return " ".join(f"{name}=…" if value is None else f"[{name}={value}]" for name, value in self.defaults.items())

    def bind(self, given: Any) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise StoreError(f"{self.name} takes its parameters by name: {self.usage}.")
        values = self.defaults | dict(given)
        missing = [name for name in self.defaults if values[name] is None]
        if unknown := given.keys() - self.defaults.keys():
            raise StoreError(f"{self.name} has no parameter {some(sorted(unknown))}. It takes: {self.usage or 'none'}.")
        if missing:
            raise StoreError(f"{self.name} needs {some(missing)}. Give it as `parameters={{{missing[0]!r}: VALUE}}`.")
        return values


def named_queries() -> dict[str, NamedQuery]:
    queries = {}
    for path in sorted(bundled_folder("queries").glob("*.sql")):
        text = path.read_text(encoding="utf-8")
        parameters = re.finditer(r"^-- \$(\w+)(?: = ([^:]+))?:", text, re.MULTILINE)
        purpose = text.partition("\n")[0].removeprefix("-- ")
        queries[path.stem] = NamedQuery(path.stem, purpose, {match[1]: match[2] for match in parameters}, text)
    return queries


def list_named() -> str:
    lines = [(f"  {query.name} {query.usage}", f"      {query.purpose}") for query in named_queries().values()]
    return "\n".join(line.rstrip() for pair in lines for line in pair)


def find_named(name: str) -> NamedQuery:
    if query := named_queries().get(name.replace("-", "_")):
        return query
    raise StoreError(f"No query is named {name!r}. The named queries are:\n{list_named()}")
