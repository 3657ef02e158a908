"""What people's names for files, keys, columns and dimensions say about the values under them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args
from urllib.parse import unquote

from easydub_store.sources.text import column_name
from easydub_store.storage.keys import Quantity

Kind = Literal["", "epoch", "model", "sample", "class", "augmentation"]  # of an axis or a column of ids
AXES = get_args(Kind)[1:]


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


SUBSETS = {"train": "train", "training": "train", "retain": "retain", "forget": "forget"}
SUBSETS |= dict.fromkeys(["val", "valid", "validation", "test"], "val")
QUANTITIES: dict[str, Quantity] = {"margin": "margins", "margins": "margins", "confs": "margins"}
QUANTITIES |= {"logit": "logits", "logits": "logits"}

MODELS = _words("model id seed run experiment exp trial replica rep member net job task ckpt checkpoint version oracle")
PARTS = _words("rank gpu worker part batch chunk shard")
FILLERS = _words("all unlearned of set split per the epoch")
# Other models than the user's.
OTHER_MODELS = _words("oracle oracles retrain retrained pretrain pretrained original baseline reference before")
# Arrays that are saved beside margins. One is known by all of its words, and a summary by any.
_COMPANIONS = _words(
    "label labels target targets y true class classes name names mask masks keep is in member membership loss losses "
    "acc accs accuracy accuracies correct correctness pred preds prediction predictions weight weights config args "
    "hparams history log logs metrics results meta metadata time times"
)
_SUMMARIES = _words("klom mean avg average std median summary")
_STATISTICS = _SUMMARIES | _words("sd stdev var variance min max sum total totals subtotal grand count")
# Words after which a number only counts models or files. After any other it may be a setting.
_COUNTED = MODELS | OTHER_MODELS | {"", *QUANTITIES, *SUBSETS}
_COUNTED |= _words("m models network repeat unlearned data file out output outputs result results scores eval")
# What is recorded of a model, and may differ between the seeds of one setting.
_RECORDS = (MODELS | PARTS | _SUMMARIES) | _words(
    "acc accuracy auc loss error score mia cost time timestamp date created seconds duration elapsed runtime step "
    "device host hostname node pid path file note notes comment"
)

_ID = r"(ids?|idxs?|index|indices|indexes|number|no)"
_SAMPLE = "(sample|example|image|img|instance|item|point|token)"
_KINDS: dict[Kind, str] = {
    "sample": rf"{_SAMPLE}s?{_ID}?|(data(set)?|train|orig(inal)?|global){_ID}",
    "model": rf"(model|seed|run|trial|replica|member|oracle)s?{_ID}?",
    "epoch": "epochs?",
    "class": "class(es)?|logits?|probs?",
    "augmentation": rf"(aug|augs|augmentations?|views?|crops?|flips?|quer(y|ies)){_ID}?",
}
_ROW_INDEX = re.compile(rf"|{_ID}|row{_ID}?|rownr")

_COLUMN = re.compile(r"(\w+)=([^=]*)")
_EPOCH = re.compile(r"(?:epoch|(?<![a-z])ep)[_=-]?([0-9]{1,9})|(?:(?<=margins__)|(?<=logits__))([0-9]{1,9})")
_FORGET_SET = re.compile(r"forget_?set[_=-]?([0-9]{1,9})?|^forget_([0-9]{1,9})(?=$|_(?:id|model|seed|run))")
_HASH = r"(?<![a-z0-9])(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=[a-f]*[0-9])(?=[0-9]*[a-f])[0-9a-f]{8,})"
_TOKEN = re.compile(rf"(?P<hash>{_HASH})|(?P<number>[0-9]{{1,18}}(?:\.[0-9]+)?(?:e-[0-9]+)?)|(?P<word>[^\W\d_]+)")
# What follows the number in 4bit or 10_percent.
_UNIT = re.compile(r"[a-z]{2,}|[kx%]|[_-](?:epochs|steps|bits?|percent|pct|shots?|layers)\b")


def words_in(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def kind_of(name: str) -> Kind:
    """What a column or a dimension of that name counts."""
    if re.search("[0-9]", name):
        return ""
    bare = re.sub("[^a-z]", "", name.lower())
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, bare)), "")


def is_row_index(name: str) -> bool:
    """Whether a column is called `index`, `id` or nothing at all, which does not say what it counts."""
    return bool(_ROW_INDEX.fullmatch(name.replace("_", "")))


def may_hold_ids(name: str) -> bool:
    """Whether a column of that name may say which sample each row is."""
    return is_row_index(name) or kind_of(name) == "sample"


def is_statistic(name: str) -> bool:
    """Whether a row of that name summarises the models. `Std margin` does, and `mean_teacher` is a model."""
    own = set(words_in(name)).difference(QUANTITIES, FILLERS)
    return bool(own) and own <= _STATISTICS and not re.search("[0-9]", name)


def is_companion(words: list[str]) -> bool:
    """Whether a name is of something saved beside margins, as `val_labels` is. `random_labels` is a method."""
    own = set(words).difference(SUBSETS, FILLERS, MODELS, PARTS)
    return bool(own) and (own <= _COMPANIONS or not own.isdisjoint(_SUMMARIES))


def counts_models(word: str, method: str | None) -> bool:
    """Whether the number after this word is a model's, as in `seed_3`, or `scrub_3` for the method scrub."""
    return word in _COUNTED or word in words_in((method or "").partition("(")[0])[-1:]


def may_be_setting(name: str) -> bool:
    """Whether a name may be a method's setting. Settings have any name, so those that are none are listed."""
    is_known = is_row_index(name) or name in ("split", "epoch", "forget_set") or kind_of(name) in ("model", "sample")
    return not is_known and _RECORDS.isdisjoint(words_in(name)[-1:])


@dataclass
class Name:
    """A parsed path. `id_3_val_logits_epoch_5` has a subset, a quantity, an epoch and the field ("id", 3)."""

    subset: str | None = None
    quantity: Quantity | None = None
    epoch: int | None = None
    forget_set: int | None = None
    parts: list[tuple[str, int | str]] = field(default_factory=list)  # rank 0, batch 7, a hash
    fields: list[tuple[str, int | str]] = field(default_factory=list)  # every other number, with the word for it
    words: list[str] = field(default_factory=list)  # those that mean none of the above
    columns: dict[str, str] = field(default_factory=dict)  # of key=value folders
    last_words: list[str] = field(default_factory=list)  # all those of the last component that has any

    @classmethod
    def of(cls, folders: Sequence[str], leaves: Sequence[str]) -> "Name":
        """Parses a path. `leaves` are the file's name without its suffix, and then any keys within the file."""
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
        """Whether the name gives a quantity or a split, and says nothing else."""
        return bool(self.quantity or self.subset) and not self.words

    def field_at(self, position: int) -> int | str | None:
        return self.fields[position][1] if position < len(self.fields) else None

    def _take(self, text: str, is_folder: bool) -> None:
        if match := _COLUMN.fullmatch(text):
            title = column_name(match[1])
            self.columns[title] = unquote(match[2])
            if title not in {"forget_set", "split", "epoch", *PARTS} and kind_of(title) != "model":
                return
        text = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", text).lower()
        if (match := _FORGET_SET.search(text)) and (is_folder or match.end() < len(text) or not match[2]):
            self.forget_set = int(match[match.lastindex]) if match.lastindex else self.forget_set
            text = text.replace(match[0], "_", 1)
        if match := _EPOCH.search(text):
            self.epoch = int(match[match.lastindex or 0])
            text = _EPOCH.sub("_", text)
        words = words_in(re.sub(_HASH, "", text))
        if set(words).difference(MODELS, PARTS, FILLERS):
            self.last_words = words
        before = ""
        for token in _TOKEN.finditer(text):
            self._take_token(token, before)
            before = token["word"] or ""

    def _take_token(self, token: re.Match[str], before: str) -> None:
        text, rest = token[0], token.string[token.end() :]
        if token["hash"]:
            self.parts.append(("hash", text))
        elif token["number"]:
            unit = _UNIT.match(rest) if before in _COUNTED - MODELS else None
            word = unit[0].strip("_-") if unit else before
            (self.parts if before in PARTS else self.fields).append((word, int(text) if text.isdecimal() else text))
        elif text in SUBSETS:
            self.subset = SUBSETS[text]
        elif text in QUANTITIES:
            self.quantity = QUANTITIES[text]
        elif len(text) == 1 and not rest[:1].isdigit():  # run_a, run_b
            self.fields.append((before, text))
        elif text == "oracle" or text not in MODELS | PARTS | FILLERS:
            self.words.append(text)
