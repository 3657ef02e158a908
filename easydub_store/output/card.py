"""The dataset card of a store that is published on the Hub, and the ranking that the Hub's viewer shows with it."""

import html
import shlex

from msgspec.structs import replace

from easydub_store._base.display import formatted
from easydub_store.query.info import ensembles_table
from easydub_store.storage.catalog import Catalog
from easydub_store.storage.selection import Selection
from easydub_store.storage.snapshot import Snapshot
from easydub_store.storage.tables import as_parquet

_MARK = "<!-- Written by easydub-store. Remove this line to keep your own edits. -->"
_TAGS = "tags:\n- machine-unlearning\n- klom\n- zarr"
_RANKING = "ranking.parquet"
# Naming the one file keeps the viewer from taking the store's own tables for the dataset.
_VIEWER = f'configs:\n- config_name: ranking\n  data_files: "{_RANKING}"'


def write_card(store: Snapshot, source: Catalog | None = None) -> None:
    """Write README.md into a store on the Hub, unless someone has written their own or taken ours over.

    A store that was copied from `source` also gets its ranking, if it can be ranked.
    """
    backend = store.backend
    if not backend.where().startswith("hf://"):
        return
    old = backend.read_or_none("README.md")
    if old and (_MARK.encode() not in old or old == _card(store, has_ranking=True)):
        return
    ranking = _ranking(store, source) if source else None
    if ranking:
        backend.write(_RANKING, ranking)
    if (card := _card(store, has_ranking=bool(ranking))) != old:
        backend.write("README.md", card)
    backend.flush()


def _ranking(store: Snapshot, source: Catalog) -> bytes | None:
    """Return the store's ranking as Parquet. If the source holds the same, it is read there, to save a download."""
    from easydub_store.output.export import ranking_of

    if isinstance(source, Snapshot) and _contents(source) == _contents(store):
        entry = replace(source.manifest.entry, version=store.version)
        store = Snapshot(source.backend, replace(source.manifest, entry=entry))
    ranking = ranking_of(store, Selection())
    return None if ranking is None else as_parquet(ranking)


def _contents(store: Snapshot) -> object:
    """Return what a store holds, in a form that is equal for a store and its whole copy."""
    segments = sorted(repr(replace(segment, id="")) for segment in store.manifest.segments)
    return segments, store.dataset, store.manifest.forget_sets, store.models


def _card(store: Snapshot, has_ranking: bool) -> bytes:
    dataset = store.dataset
    url = shlex.quote(store.where)
    viewer = f" The viewer shows how `table` ranks the methods of version {store.version}." if has_ranking else ""
    sections = [
        f"---\n{_TAGS}\n{_VIEWER if has_ranking else 'viewer: false'}\n---\n{_MARK}",
        "# Margins for scoring machine unlearning",
        f"<p>{html.escape(dataset.name)}: {dataset.n_train:,} training and {dataset.n_val:,} validation samples. "
        f"{html.escape(' '.join((dataset.description or '').split()))}</p>",
        "This is an easydub-store: Zarr v3 segments and Parquet tables, of which a query reads only what it needs."
        + viewer,
        f"```sh\neasydub-store klom {url}\neasydub-store copy {url} local.store\n```",
        formatted(ensembles_table(store).drop_columns(["n_samples", "version"]), "markdown").rstrip(),
        "KLOM is from Georgiev et al., arXiv 2410.23232. The EasyDUB benchmark is by Rinberg et al., arXiv 2602.16400.",
    ]
    return ("\n\n".join(sections) + "\n").encode()
