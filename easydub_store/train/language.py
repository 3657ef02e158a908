"""The margins of a Hugging Face causal language model, or of an adapter, on a store's texts.

Only weights and settings are read from a folder: never its code, and no pickled object.
"""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from easydub_store._base import arrow
from easydub_store._base.arrays import Floats, Ints
from easydub_store._base.messages import FileError, hint, naming, progress, require, some
from easydub_store.metrics.tokens import token_margins
from easydub_store.sources.texts import load_tokenizer, vocabulary_digest
from easydub_store.storage.catalog import Catalog
from easydub_store.train.device import in_true_float32, start_device
from easydub_store.train.user_code import trying

_LOGITS_AT_ONCE = {"cpu": 2**25, "mps": 2**27, "cuda": 2**29}
_MOST_TOKENS = 2**14  # in a batch, since with a small vocabulary the layers take more memory than the logits
_SPARE_ROWS = 1024  # by which models round up their vocabulary
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
_BY_HAND = "Run it yourself, and give its logits to `token_margins`."
_NOT_SCORED = -100


class LanguageEvaluator:
    """Gives the margins of a model's folder, for `add` and `score`."""

    def __init__(self, catalog: Catalog, device: str | None) -> None:
        self._catalog = catalog
        self._samples = catalog.samples
        self._device = start_device(device)
        self._token_ids = np.concatenate([arrow.to_numpy(block[0]) for block in self._samples.blocks(["token_id"])])
        cells = self._samples.column("context_ids", self._samples.offsets[:-1]).to_pylist()
        self._contexts = [np.array(cell.split(), np.int64) for cell in cells]  # before each one's first scored token

    def __call__(self, folder: str) -> Floats:
        with naming(folder), _quietly(), torch.inference_mode():
            with trying(f"Loading {folder}", f"If it is whole, it may need code of its own. {_BY_HAND}"):
                # A CPU is slow in half precision, which also makes margins depend on the batch.
                model = _load(folder, torch.float32 if self._device.type == "cpu" else "auto")
            self._check_tokenizer(folder, model)
            with trying(f"Evaluating {folder}", "If it is too large for the device, use `device='cpu'`."):
                return self._margins(model.to(self._device).eval(), Path(folder).name)

    def _check_tokenizer(self, folder: str, model: Any) -> None:
        """Refuse a model of another vocabulary. Where no tokenizer was saved, only its size and end token can tell."""
        ours = self._catalog.dataset.tokenizer
        config = model.config.get_text_config()
        assert ours, "a store of texts records its tokenizer"
        n_rows = model.get_input_embeddings().num_embeddings
        is_same = n_rows > max(self._token_ids.max(), *map(np.max, self._contexts))
        if saved := next(filter(_has_tokenizer, [folder, config.name_or_path]), None):
            theirs = load_tokenizer(saved)
            added = theirs.added_tokens_decoder
            is_same &= all(number in added and added[number].special for number in range(ours.size, len(theirs)))
            is_same &= vocabulary_digest(theirs, ours.size, ours.special_ids) == ours.digest
        else:
            ends = [end for end in np.ravel(config.eos_token_id or []) if end < ours.size]
            is_same &= ours.size - len(ours.special_ids) <= n_rows <= ours.size + _SPARE_ROWS
            is_same &= not ends or not ours.special_ids or not set(ends).isdisjoint(ours.special_ids)
            hint(f"{folder} has no tokenizer in it, so only its size and its end token were held to {ours.name}'s.")
        if not is_same:
            also = "" if saved else f" If it is the same one, save it in that folder: the model has {n_rows:,} tokens."
            cause = f"has another tokenizer than the store's, {ours.name}, so its margins would be of other words"
            raise FileError(cause, f"Create a store with its own `tokenizer=`.{also}")

    def _margins(self, model: Any, name: str) -> Floats:
        """Evaluate all sequences, longest first, so that a batch needs little padding and memory runs out early."""
        lengths = np.diff(self._samples.offsets) + [len(context) for context in self._contexts]
        limit = getattr(model.config.get_text_config(), "max_position_embeddings", np.inf)
        if 0 < limit < lengths.max():
            raise FileError(
                f"reads {limit:,} tokens, but sequence {lengths.argmax()} has {lengths.max():,}",
                f"Create the store with `max_length={limit}` and `truncate=True`.",
            )
        margins = np.empty(self._catalog.dataset.n_samples, np.float32)
        waiting = np.argsort(-lengths, kind="stable")
        n_tokens = min(_MOST_TOKENS, _LOGITS_AT_ONCE[self._device.type] // model.get_input_embeddings().num_embeddings)
        with progress(f"Evaluating {name}", len(waiting)) as advance, in_true_float32():
            while len(waiting):
                batch = waiting[: max(1, n_tokens // lengths[waiting[0]])]
                try:
                    margins[self._samples.of_sequences(batch)] = self._batch_margins(model, batch, lengths[batch])
                except torch.OutOfMemoryError:
                    if len(batch) == 1:
                        raise
                    n_tokens //= 2
                    continue
                waiting = waiting[len(batch) :]
                advance(len(batch))
        return margins

    def _batch_margins(self, model: Any, sequence_ids: Ints, lengths: Ints) -> Floats:
        """Evaluate some sequences together. The padding is on the right, where a causal model cannot see it."""
        mask = np.arange(lengths.max()) < lengths[:, None]
        offsets = self._samples.offsets
        ids = np.zeros(mask.shape, np.int64)
        labels = np.full(mask.shape, _NOT_SCORED)
        for row, number in enumerate(sequence_ids):
            context, scored = self._contexts[number], self._token_ids[offsets[number] : offsets[number + 1]]
            ids[row, : lengths[row]] = np.concatenate([context, scored])
            labels[row, len(context) : lengths[row]] = scored
        inputs, attention = (torch.as_tensor(each, dtype=torch.long, device=self._device) for each in (ids, mask))
        logits = model(input_ids=inputs, attention_mask=attention, use_cache=False).logits
        # Prompt tuning puts tokens of its own first. A wrecked model may repeat its input, which is a real result.
        return token_margins(logits[:, -mask.shape[1] :], labels, keep_suspect=True)[0]


def _has_tokenizer(folder: str) -> bool:
    return any(Path(folder, name).is_file() for name in _TOKENIZER_FILES)


def _load(name: str, dtype: Any) -> Any:
    """Load a model whole, or refuse it: transformers and peft would fill in missing weights at random."""
    if Path(name, "adapter_config.json").is_file():
        return _with_adapter(name, dtype)
    transformers = require("transformers", "language")
    # A config may name an attention kernel on the Hub, which is code.
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config._attn_implementation = None  # noqa: SLF001
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if config.is_encoder_decoder or is_masked:
        raise FileError(f"is a {config.model_type} model, which is not causal", f"{_BY_HAND[:-1]} with `shift=False`.")
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        name, config=config, dtype=dtype, trust_remote_code=False, weights_only=True, output_loading_info=True
    )
    if missing := found["missing_keys"]:
        raise FileError(f"lacks the weights {some(sorted(missing), 3)}", "Save the whole model with save_pretrained.")
    return model


def _with_adapter(folder: str, dtype: Any) -> Any:
    peft = require("peft", "language")
    settings = json.loads(Path(folder, "adapter_config.json").read_bytes())
    if settings.get("megatron_config"):  # with which peft imports a module that the file names
        raise FileError("is an adapter for Megatron, which needs code of its own", _BY_HAND)
    base_name = settings.get("base_model_name_or_path") or "none"
    with trying(f"Loading {folder}'s base, {base_name},", "Check base_model_name_or_path in its adapter_config.json."):
        base = _load(base_name, dtype)
    base = base.merge_and_unload() if isinstance(base, peft.PeftModel) else base
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide transformers' own progress bars, which `--quiet` would not."""
    logging = require("transformers", "language").logging
    was_shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_shown:
            logging.enable_progress_bar()
