"""A user's texts as a store's sequences: each scored token with its id and its words, and what stands before them.

A prompt and its text are tokenised as one string, as a model was trained on them. Texts are kept to the letter, so
their files get none of the tidying that tables of numbers do.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from easydub_store._base.arguments import check_count
from easydub_store._base.arrays import Ints
from easydub_store._base.limits import MAX_NAME_LENGTH
from easydub_store._base.messages import FileError, StoreError, hint, logger, naming, plural, progress, require, some
from easydub_store.sources.delimited import parse_verbatim
from easydub_store.sources.formats import parse_file
from easydub_store.sources.paths import is_path, name_of
from easydub_store.sources.table import Table, as_table, is_text, table_of
from easydub_store.sources.text import column_name, decode_text, parse_printed
from easydub_store.storage.backends import read_file
from easydub_store.storage.manifest import Tokenizer
from easydub_store.storage.tables import TEXT_COLUMNS

_ROWS_AT_ONCE = 1000
_GIVE_ROWS = "Give JSON Lines, Parquet or CSV with a column of texts, or in Python a list of texts or of dicts."


@dataclass(frozen=True)
class TextOptions:
    """What a user asked of `create_store` about texts."""

    tokenizer: Any = None
    text_column: str | None = None
    prompt_column: str | None = None
    chat_template: bool = False
    max_length: int | None = None
    truncate: bool = False


class Texts(NamedTuple):
    tokens: pa.Table  # a row for each scored token, with TEXT_COLUMNS
    lengths: Ints  # of the sequences
    n_train: int  # tokens
    tokenizer: Tokenizer


def read_texts(texts: Any, options: TextOptions) -> Texts:
    """Reads and tokenises the training texts and then the validation texts, which may be None."""
    if not isinstance(texts, tuple | list) or len(texts) != 2 or options.tokenizer is None:
        raise StoreError("A store of texts needs `texts=`, a pair of training and validation rows, and `tokenizer=`.")
    check_count("max_length", options.max_length, least=2)
    names = [name_of(texts[0], "The training set"), name_of(texts[1], "The validation set")]
    splits = []
    for name, source in zip(names, texts, strict=True):
        with naming(name):
            splits.append(_prompts_and_texts(source, options))
    if not splits[0]:
        raise StoreError(f"{names[0]} has no rows. {_GIVE_ROWS}")

    tokenizer = load_tokenizer(options.tokenizer) if is_path(options.tokenizer) else options.tokenizer
    if not getattr(tokenizer, "is_fast", False):
        raise StoreError("`tokenizer=` must be a name, a folder or a fast tokenizer, which tells each token's words.")
    parts = []
    for name, rows in zip(names, splits, strict=True):
        with naming(name):
            parts.append(_tokenised(rows, tokenizer, options))
    tokens = pa.concat_tables(parts)
    starts = np.flatnonzero(tokens["context_ids"].is_valid())
    lengths = np.diff(starts, append=len(tokens))
    scored = "".join(tokens["token"][: lengths[0]].to_pylist())
    hint(f"Sequence 0 is {tokens['context'][0].as_py()[-200:]!r} and then {scored[:200]!r}, which is scored.")
    return Texts(tokens, lengths, len(parts[0]), _record_of(tokenizer))


def _prompts_and_texts(source: Any, options: TextOptions) -> list[tuple[str, str]]:
    contents = _contents(os.fspath(source), options) if is_path(source) else source
    if (table := _as_rows(contents)) is None:
        return []
    table.tell_skipped(name_of(source))
    texts = _column(table, options.text_column or "text", "text_column")
    if empty := [row for row, text in enumerate(texts) if not text.strip()]:
        raise FileError(f"has no text in row {some(empty)}, counting from 0", "Remove or complete those rows.")
    has_prompts = options.prompt_column or options.chat_template or "prompt" in table.names
    prompts = _column(table, options.prompt_column or "prompt", "prompt_column") if has_prompts else [""] * len(texts)
    return list(zip(prompts, texts, strict=True))


def _contents(path: str, options: TextOptions) -> Any:
    data = read_file(path)
    suffix = path.lower().rpartition(".")[2]
    if suffix not in ("jsonl", "ndjson", "json", "csv", "tsv", "txt"):
        return parse_file(path, data)
    text = decode_text(data, path).removeprefix("\ufeff") if data else ""
    text = text if "\n" in text else text.replace("\r", "\n")  # as an old Mac ends its lines
    lines = [line.removesuffix("\r") for line in text.split("\n") if line.strip()]
    if suffix == "txt" or not lines:
        return lines
    if suffix in ("csv", "tsv"):
        return parse_verbatim(text, "\t" if suffix == "tsv" else ",;\t", options.text_column or "text")
    records = parse_printed(text)
    return [records] if suffix != "json" and isinstance(records, Mapping) else records


def _as_rows(rows: Any) -> Table | None:
    """Any rows as a table, or None if there are none."""
    if table := as_table(rows):
        return table
    if isinstance(rows, Mapping) and all(isinstance(column, list) for column in rows.values()):
        return table_of(list(rows.items()))
    if isinstance(rows, Iterable) and not isinstance(rows, str | Mapping):
        rows = [{"text": row} if isinstance(row, str) else row for row in rows]
    if rows is None or rows == []:
        return None
    if table := as_table(rows):
        return table
    raise FileError("is not rows of texts", _GIVE_ROWS)


def _column(table: Table, title: str, option: str) -> list[str]:
    if column_name(title) not in table.names:
        raise FileError(f"has no column {title}, only {some(table.titles)}", f"Name the one to use with `{option}=`.")
    column = table.column(table.names.index(column_name(title)))
    if not (is_text(column) or pa.types.is_integer(column.type) or column.null_count == len(column)):
        raise FileError(f"has {column.type} in the column {title}", "Give each row one text.")
    return ["" if cell is None else str(cell) for cell in column.to_pylist()]


def _tokenised(rows: list[tuple[str, str]], tokenizer: Any, options: TextOptions) -> pa.Table:
    limit = options.max_length or tokenizer.model_max_length
    batches = []
    too_long = []
    with progress("Tokenising", len(rows)) as advance:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            batch = [_as_read(*row, tokenizer, options.chat_template) for row in rows[start : start + _ROWS_AT_ONCE]]
            encoded = tokenizer(
                [whole for _, whole in batch],
                add_special_tokens=not options.chat_template,
                return_offsets_mapping=True,
                verbose=False,
            )
            tokens = []
            for k, (ids, spans) in enumerate(zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)):
                if len(ids) > limit:
                    too_long.append(start + k)
                if not (own := _scored_tokens(*batch[k], ids[:limit], spans[:limit], tokenizer)):
                    raise FileError(
                        f"has no token to score in row {start + k}, counting from 0",
                        f"Neither a prompt nor a first token is scored, and only the first {limit:,} tokens count.",
                    )
                tokens += own
            batches.append(pa.RecordBatch.from_pylist(tokens, TEXT_COLUMNS))
            advance(len(batch))
    if too_long and not options.truncate:
        raise FileError(
            f"has more than {limit:,} tokens in row {some(too_long)}, counting from 0",
            "Cut such rows with `truncate=True`, or raise `max_length=` if your models can read more.",
        )
    if too_long:
        logger.warning(f"Cut {plural(len(too_long), 'text')} of {len(rows):,} to {limit:,} tokens.")
    return pa.Table.from_batches(batches, TEXT_COLUMNS)


def _as_read(prompt: str, text: str, tokenizer: Any, is_chat: bool) -> tuple[str, str]:
    """The part of a row that is not scored, and the whole string that a model reads."""
    if not is_chat:
        return prompt, prompt + text
    if not tokenizer.chat_template:
        raise StoreError(f"{tokenizer.name_or_path} has no chat template. Leave out `chat_template=True`.")
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
    asked = tokenizer.apply_chat_template(turns[:1], tokenize=False, add_generation_prompt=True)
    whole = tokenizer.apply_chat_template(turns, tokenize=False)
    return os.path.commonprefix([asked, whole]), whole  # noqa: RUF071


def _scored_tokens(
    prompt: str, whole: str, ids: list[int], spans: list[tuple[int, int]], tokenizer: Any
) -> list[dict[str, Any]]:
    """A row for each token that ends after the prompt. Of tokens that share a letter, the first gets it."""
    ends = list(accumulate((end for _, end in spans), max))
    first = max(1, sum(end <= len(prompt) for end in ends))
    words = [whole[start:end] for start, end in pairwise([0, *ends])]
    if spans and spans[-1] == (0, 0):  # an end token, which the tokenizer added
        words[-1] = tokenizer.convert_ids_to_tokens(ids[-1])
    tokens = [{"token_id": number, "token": word} for number, word in zip(ids[first:], words[first:], strict=True)]
    if tokens:
        tokens[0] |= {"context": "".join(words[:first]), "context_ids": " ".join(map(str, ids[:first]))}
    return tokens


def load_tokenizer(name: str | os.PathLike[str]) -> Any:
    """Loads a tokenizer by its name on the Hub or from a folder, and runs none of its code."""
    transformers = require("transformers", "language")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=False)  # noqa: PTH111
    except Exception as error:  # transformers has no one class for a bad name or file
        cause = str(error).strip().partition("\n")[0][:200]
        raise StoreError(f"Cannot load the tokenizer of {name} ({cause}). Check the name or the folder.") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # as it is made from a model's config alone
        raise StoreError(f"{name} has no tokenizer's files. Name the base model, or save the tokenizer there.")
    return tokenizer


def _record_of(tokenizer: Any) -> Tokenizer:
    added = {number: token for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    special = tuple(sorted({*added, *tokenizer.all_special_ids}))
    name = tokenizer.name_or_path[-MAX_NAME_LENGTH:] or type(tokenizer).__name__
    return Tokenizer(name, len(tokenizer), special, vocabulary_digest(tokenizer, len(tokenizer), special))


def vocabulary_digest(tokenizer: Any, size: int, special_ids: Iterable[int]) -> str:
    """A digest of the first `size` tokens but for the special ones, which fine-tuning often renames."""
    ordinary = sorted(set(range(size)).difference(special_ids))
    return hashlib.sha256(json.dumps(tokenizer.convert_ids_to_tokens(ordinary)).encode()).hexdigest()
