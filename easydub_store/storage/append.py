"""Adding models that are in memory to a store."""

from easydub_store.arrays import Floats
from easydub_store.storage.draft import Draft
from easydub_store.storage.keys import EnsembleKey, array_name
from easydub_store.storage.manifest import Origin
from easydub_store.storage.segments import SegmentWriter


def write_models(
    draft: Draft, key: EnsembleKey, origin: Origin, margins: Floats, logits: Floats | None = None
) -> SegmentWriter:
    """Write the values of whole models, with copies of their forget columns. The caller gives them their ids."""
    indices = draft.forget_indices
    copied = list(indices) if key.forget_set is None else [key.forget_set]
    writer = SegmentWriter(draft.base.backend, key, len(margins), origin, indices)
    for model, row in enumerate(margins):
        rows = {"margins": row, **{array_name("margins", number): row[indices[number]] for number in copied}}
        writer.append(rows if logits is None else {**rows, "logits": logits[model]})
    return writer
