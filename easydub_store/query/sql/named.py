"""The named queries of queries/. Each file opens with its purpose, then one line for each parameter."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from easydub_store._base import bundled_folder
from easydub_store._base.arguments import check_choice, is_integer
from easydub_store._base.messages import StoreError, some
from easydub_store.query.pairs import choose_ensembles
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.keys import ORACLE, PRETRAIN, SPLITS
from easydub_store.storage.selection import Selection, one_method
from easydub_store.storage.settings import family_of


class NamedQuery(NamedTuple):
    name: str
    purpose: str
    defaults: dict[str, str | None]  # None where the parameter is required
    text: str

    @property
    def usage(self) -> str:
        return " ".join(f"{name}=…" if value is None else f"[{name}={value}]" for name, value in self.defaults.items())

    def bind(self, catalog: Catalog, given: Any) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise StoreError(f"{self.name} takes its parameters by name: {self.usage}.")
        values = self.defaults | dict(given)
        missing = [name for name in self.defaults if values[name] is None]
        if unknown := given.keys() - self.defaults.keys():
            raise StoreError(f"{self.name} has no parameter {some(sorted(unknown))}. It takes: {self.usage or 'none'}.")
        if missing:
            raise StoreError(f"{self.name} needs {some(missing)}. Give it as `parameters={{{missing[0]!r}: VALUE}}`.")
        if "method" in values:
            values["method"] = one_method(catalog, values["method"])
        _check(catalog, values)
        if f"= '{PRETRAIN}'" in self.text:  # it reads those models whatever its parameters
            catalog.check_method(PRETRAIN)
        return values


def _check(catalog: Catalog, values: dict[str, Any]) -> None:
    """Refuse a parameter that names something which the store lacks, since the query would only give no rows."""
    forget_set = _whole(values.get("forget_set"))
    if forget_set is not None:
        catalog.oracles(forget_set)
    if "method" in values:
        choose_ensembles(catalog, Selection((values["method"],), (forget_set,)))
    if "split" in values:
        check_choice("split", values["split"], (*SPLITS, "train"))
    if "family" in values:
        _check_setting(catalog, forget_set, str(values["family"]), str(values["setting"]))
    if "sequence_id" in values:
        _check_sequence(catalog, _whole(values["sequence_id"]))


def _check_sequence(catalog: Catalog, sequence_id: Any) -> None:
    last = len(catalog.samples.offsets) - 2
    if not is_integer(sequence_id) or not 0 <= sequence_id <= last:
        raise StoreError(f"{catalog.where} has no sequence {sequence_id!r}. Its sequences are 0 to {last}.")


def _check_setting(catalog: Catalog, forget_set: int, family: str, setting: str) -> None:
    keys = [key for key in catalog.ensembles() if key.forget_set == forget_set and key.method != ORACLE]
    members = [key for key in keys if family_of(key.method) == family]
    if not members:
        families = some(sorted({family_of(key.method) for key in keys}), 20)
        raise StoreError(f"Forget set {forget_set} has no family {family!r}. Its families are: {families}.")
    settings = sorted({name for key in members for name in catalog.params(key)})
    if setting not in settings:
        raise StoreError(f"{family} has no setting {setting!r}. Its settings are: {some(settings, 20)}.")


def _whole(value: Any) -> Any:
    """Read 2.0 and "2" as 2, as DuckDB does."""
    with suppress(TypeError, ValueError, OverflowError):
        if float(value) == int(float(value)):
            return int(float(value))
    return value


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
