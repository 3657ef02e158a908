"""Training networks by a recipe, and unlearning from them. All of it needs torch, so it is imported late.

Read from `training` and `unlearning`. Each plans what a store lacks, and has `workers` do it with a `Setup`.
"""

from easydub_store._base.messages import require

require("torch", "train")
