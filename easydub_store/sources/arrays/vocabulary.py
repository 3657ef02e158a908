"""The words by which people name things, in files, keys, columns and dimensions alike. docs/score.md lists them."""

import re
from typing import Literal

from easydub_store.storage.keys import Quantity

Kind = Literal["", "e", "m", "s", "c", "a"]
AXES: dict[Kind, str] = {"e": "epoch", "m": "model", "s": "sample", "c": "class", "a": "augmentation"}


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


COVERS = {"train": "train", "training": "train", "retain": "retain", "forget": "forget"}
COVERS |= dict.fromkeys(["val", "valid", "validation", "test"], "val")
QUANTITIES: dict[str, Quantity] = {"margin": "margins", "margins": "margins", "confs": "margins"}
QUANTITIES |= {"logit": "logits", "logits": "logits"}

MODELS = _words("model id seed run experiment exp trial replica rep member net job task ckpt checkpoint version oracle")
PARTS = _words("rank gpu worker part batch chunk shard")
FILLERS = _words("all unlearned of set split per the epoch")
STEPS = _words("step steps iter iteration it")
SETTINGS = _words("lr wd alpha beta gamma lambda temperature momentum noise sigma epochs bs aug augmentation method")
# Values of other models than the user's, or of the same models at another time.
OTHER_MODELS = _words("oracle oracles retrain retrained pretrain pretrained original baseline reference before")
OTHER_TIMES = _words("best last final ema old new copy backup after")
# Arrays that are saved beside margins. One is known by all of its words, and a summary by any.
COMPANIONS = _words(
    "label labels target targets y true class classes name names mask masks keep is in member membership loss losses "
    "acc accs accuracy accuracies correct correctness pred preds prediction predictions weight weights config args "
    "hparams history log logs metrics results meta metadata time times"
)
SUMMARIES = _words("klom mean avg average std median summary")
_STATISTICS = SUMMARIES | _words("sd stdev var variance min max sum total count")

_ID = r"(ids?|idxs?|index|indices|indexes|number|no)"
_KINDS: dict[Kind, str] = {
    "s": rf"(sample|example|image|img|instance|item|point|token)s?{_ID}?|(data(set)?|train|orig(inal)?|global){_ID}",
    "m": rf"(model|seed|run|trial|replica|member|oracle)s?{_ID}?",
    "e": "epochs?",
    "c": "class(es)?|logits?|probs?",
    "a": rf"(aug|augs|augmentations?|views?|crops?|flips?|quer(y|ies)){_ID}?",
}
_ROW_INDEX = re.compile(rf"|{_ID}|row{_ID}?|rownr")


def kind_of(name: str) -> Kind:
    """What a column or a dimension of that name counts."""
    bare = re.sub("[^a-z]", "", name.lower()) if not re.search("[0-9]", name) else "0"
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, bare)), "")


def is_row_index(name: str) -> bool:
    return bool(_ROW_INDEX.fullmatch(name.replace("_", "")))


def words_in(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def is_statistic(name: str) -> bool:
    """`mean` or `Std margin`, as the name of a row among the models. `mean_teacher` is a model."""
    own = set(words_in(name)).difference(QUANTITIES, FILLERS)
    return bool(own) and own <= _STATISTICS and not re.search("[0-9]", name)


def is_companion(words: list[str]) -> bool:
    """`val_labels` is, and so is `mean_margin`; `random_labels`, a method, is not."""
    own = set(words).difference(COVERS, FILLERS, MODELS, PARTS)
    return bool(own) and (own <= COMPANIONS or not own.isdisjoint(SUMMARIES))
