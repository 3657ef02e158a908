"""What the path of a file, and the keys within it, say about the values there."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote

from easydub_store.sources.arrays import vocabulary
from easydub_store.sources.arrays.vocabulary import COVERS, FILLERS, MODELS, PARTS, QUANTITIES, words_in
from easydub_store.sources.files.cells import column_name
from easydub_store.storage.keys import Quantity

_COLUMN = re.compile(r"(\w+)=([^=]*)")
_EPOCH = re.compile(r"(?:epoch|(?<![a-z])ep)[_=-]?([0-9]{1,9})|(?:(?<=margins__)|(?<=logits__))([0-9]{1,9})")
_FORGET_SET = re.compile(r"forget_?set[_=-]?([0-9]{1,9})?|^forget_([0-9]{1,9})(?=$|_(?:id|model|seed|run))")
_HASH = r"(?<![a-z0-9])(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=[a-f]*[0-9])(?=[0-9]*[a-f])[0-9a-f]{8,})"
_TOKEN = re.compile(rf"(?P<hash>{_HASH})|(?P<number>[0-9]{{1,18}}(?:\.[0-9]+)?(?:e-[0-9]+)?)|(?P<word>[^\W\d_]+)")


@dataclass
class Name:
    """`id_3_val_logits_epoch_5` has a cover, a quantity, an epoch and the field ("id", 3)."""

    cover: str | None = None
    quantity: Quantity | None = None
    epoch: int | None = None
    forget_set: int | None = None
    parts: list[tuple[str, int | str]] = field(default_factory=list)  # rank 0, batch 7, a hash
    fields: list[tuple[str, int | str]] = field(default_factory=list)  # every other number, after the word before it
    words: list[str] = field(default_factory=list)  # those that mean none of the above
    columns: dict[str, str] = field(default_factory=dict)  # of key=value folders
    last_words: list[str] = field(default_factory=list)  # all those of the last component that has any

    @classmethod
    def of(cls, folders: Sequence[str], leaves: Sequence[str]) -> "Name":
        """`leaves` are the file's name without its suffix, and then any keys."""
        name = cls()
        for folder in folders:
            name._take(folder, is_folder=True)
        for leaf in leaves:
            name._take(leaf, is_folder=False)
        return name

    @property
    def pattern(self) -> tuple[tuple[str, ...], int]:
        """What the names of one ensemble's files have in common."""
        return tuple(self.words), len(self.fields)

    @property
    def is_plain(self) -> bool:
        """Whether it says that these are margins or logits, or of which split, and nothing else."""
        return bool(self.quantity or self.cover) and not self.words

    @property
    def is_companion(self) -> bool:
        return vocabulary.is_companion(self.last_words)

    def _take(self, text: str, is_folder: bool) -> None:
        if match := _COLUMN.fullmatch(text):
            title = column_name(match[1])
            self.columns[title] = unquote(match[2])
            if title not in {"forget_set", "split", "epoch", *PARTS} and vocabulary.kind_of(title) != "m":
                return
        text = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", text).lower()
        if (match := _FORGET_SET.search(text)) and (is_folder or match.end() < len(text) or not match[2]):
            self.forget_set = int(match[match.lastindex]) if match.lastindex else self.forget_set
            text = text.replace(match[0], "_", 1)
        if match := _EPOCH.search(text):
            self.epoch = int(match[match.lastindex or 0])
            text = _EPOCH.sub("_", text)
        if set(words := words_in(re.sub(_HASH, "", text))).difference(MODELS, PARTS, FILLERS):
            self.last_words = words
        before = ""
        for token in _TOKEN.finditer(text):
            before = self._take_token(token, before)

    def _take_token(self, token: re.Match[str], before: str) -> str:
        """Returns the word that the next token follows."""
        text = token[0]
        if token["hash"]:
            self.parts.append(("hash", text))
        elif token["number"]:
            (self.parts if before in PARTS else self.fields).append((before, int(text) if text.isdecimal() else text))
        elif text in COVERS:
            self.cover = COVERS[text]
        elif text in QUANTITIES:
            self.quantity = QUANTITIES[text]
        elif len(text) == 1 and not token.string[token.end() :][:1].isdigit():  # run_a, run_b
            self.fields.append((before, text))
        elif text == "oracle" or not (text in MODELS or text in PARTS or text in FILLERS):
            self.words.append(text)
        return text if token["word"] else ""
