"""What the name of a column, a key or a file says about a forget set."""

import re
from enum import Enum, auto
from typing import NamedTuple

from easydub_store.sources.arrays.vocabulary import is_companion, is_row_index, kind_of, words_in

_FORGET = {"forget", "forgotten", "forgot", "unlearn", "unlearned", "delete", "deleted", "remove", "removed", "fgt"}
_PLAIN = {"is", "in", "to", "set", "mask", "flag", "list", "the"}
_RETAIN = {"retain", "retained", "remain", "remaining", "keep", "kept"}
_OTHER_SAMPLES = {"train", "val", "valid", "validation", "test"}
_CLASSES = {"class", "classes", "label", "labels", "target", "targets"}


class Role(Enum):
    FORGET_IDS = auto()  # forget_indices
    FORGET = auto()  # forget, is_forget, mask: a flag beside ids, or else a list
    SAMPLES = auto()  # sample_id
    INDEX = auto()  # index, id, or no name
    RETAIN = auto()
    OTHER = auto()  # label, seed, val_indices
    UNKNOWN = auto()


class Meaning(NamedTuple):
    holds: str
    fix: str


def role_of(name: str) -> Role:
    words = words_in(name)
    rest = "_".join(word for word in words if word not in _FORGET | _PLAIN)
    if _RETAIN.intersection(words) or ("not" in words and _FORGET.intersection(words)):
        return Role.RETAIN
    if _FORGET.intersection(words) and not rest:
        return Role.FORGET
    if _FORGET.intersection(words) and (is_row_index(rest) or kind_of(rest) == "s" or names_sequences(rest)):
        return Role.FORGET_IDS
    if name == "mask":
        return Role.FORGET
    if kind_of(name) == "s":
        return Role.SAMPLES
    if is_row_index(name):
        return Role.INDEX
    is_other = is_companion(words) or kind_of(name) or (_CLASSES | _OTHER_SAMPLES).intersection(words)
    return Role.OTHER if is_other or name in ("position", "split") else Role.UNKNOWN


def names_a_split(text: str) -> bool:
    return not text or role_of(text) in (Role.FORGET, Role.RETAIN) or text.removesuffix("_set") in _OTHER_SAMPLES


def names_sequences(name: str) -> bool:
    return bool(re.search(r"(^|_)(sequences|sequence_(ids?|idx|index|indices))$", name))


def says_otherwise(name: str) -> Meaning | None:
    """`forget_class_3` lists the samples of a class, and `forget_classes` lists classes."""
    words = words_in(name)
    if _RETAIN.intersection(words) and not _FORGET.intersection(words):
        return Meaning("the samples to retain", "Give the others, as np.setdiff1d(np.arange(n_train), retain) does.")
    if re.search(r"(?i)(classes|labels|class[ _]?ids)(\W|_to_forget| to forget)*$", name):
        return Meaning("classes, not samples", "To forget whole classes, give `classes=`.")
    return None
