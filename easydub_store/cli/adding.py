"""Commands that take your own files."""

import re
from typing import TYPE_CHECKING, Any

import click

import easydub_store
from easydub_store.cli import options
from easydub_store.cli.console import print_info, print_scores

if TYPE_CHECKING:
    from easydub_store import Store


@click.command()
@options.store
@click.option("--n-train", type=options.COUNT, metavar="N", help="The number of training samples.")
@click.option("--n-val", type=options.INDEX, metavar="N", help="The number of validation samples.")
@click.option("--labels", metavar="FILE", help="Every sample's class: the training set, then the validation set.")
@click.option("--class-names", metavar="FILE", help="The classes' names, one on each line, or a table of them.")
@click.option("--sequence-lengths", metavar="FILE", help="Each sequence's number of samples, where those are tokens.")
@click.option("--texts", nargs=2, metavar="TRAIN VAL", help="A language model's texts: JSON Lines, Parquet or CSV.")
@click.option("--tokenizer", metavar="NAME", help="The tokenizer for --texts, on the Hub or in a folder.")
@click.option("--text-column", metavar="C", help="The column that is scored; by default text.")
@click.option("--prompt-column", metavar="C", help="The column before it, which is not scored; by default prompt.")
@click.option("--chat-template", is_flag=True, help="Put each prompt and text in the tokenizer's chat template.")
@click.option(
    "--max-length", type=options.COUNT, metavar="N", help="The most tokens; by default the tokenizer's limit."
)
@click.option("--truncate", is_flag=True, help="Cut longer texts, which are otherwise an error.")
@options.output
def create(store: str, output_format: str, **choices: Any) -> None:
    """Start an empty store for a dataset of your own.

    \b
      easydub-store create digits.store --n-train 1500 --n-val 297 --labels labels.npy
      easydub-store create lm.store --texts train.jsonl val.jsonl --tokenizer distilbert/distilgpt2
    """
    is_of_texts = choices["texts"] or choices["tokenizer"]
    if not is_of_texts and None in (choices["n_train"], choices["n_val"]):
        raise click.UsageError(f"Missing option '--n-{'train' if choices['n_train'] is None else 'val'}', or --texts.")
    print_info(easydub_store.create_store(store, **choices), output_format)


@click.command()
@options.readable_store
@options.together(
    click.argument("path"),
    options.one_forget_set,
    options.epochs,
    options.user_input,
    options.images,
    options.scoring,
    options.by,
    options.scheduler,
    options.output,
)
def score(store: "Store", path: str, per_sample: str | None, output_format: str, **choices: Any) -> None:
    """Score your method against the oracles. It takes margins, logits or checkpoints, and writes nothing.

    \b
      easydub-store score dub.store margins.npy --forget-set 2
    """
    print_scores(store.score(path, **choices), output_format, per_sample)


@click.command()
@options.together(options.store, click.argument("path"))
@click.option("--method", required=True, metavar="NAME", help="The name to store it under.")
@click.option("--forget-set", type=options.COUNT, metavar="Z", help="The forget set; only pretrain needs none.")
@click.option("--epoch", type=options.INDEX, metavar="E", help="Its epoch, or the one to take where PATH has several.")
@click.option("--cost", type=click.FloatRange(min=0), metavar="C", help="Its compute, where retraining costs 1.")
@click.option("--replace", is_flag=True, help="Replace the method's models on this forget set, not extend them.")
@click.option("--param", "params", multiple=True, metavar="KEY=VALUE", help="A setting, for its name. Repeatable.")
@click.option("--keep-suspect", is_flag=True, help="Keep rows of whole numbers, and oracles with one value throughout.")
@click.option("--dry-run", is_flag=True, help="Say how PATH is read and what would be stored, and write nothing.")
@options.together(options.user_input, options.images, options.output)
def add(store: str, path: str, params: tuple[str, ...], output_format: str, **choices: Any) -> None:
    """Store your method's models under a name. Run with more models, it extends the method.

    \b
      easydub-store add dub.store margins.npy --method scrub --forget-set 2
      easydub-store add lm.store saves/npo --method npo --forget-set 1
    """
    from easydub_store.storage.settings import read_value

    if choices["forget_set"] is None and choices["method"] != "pretrain":
        raise click.UsageError("Missing option '--forget-set'.")
    settings = {name: read_value(text) for name, text in options.by_key(params).items()}
    opened = easydub_store.open_store(store)
    opened.add(path, params=settings, **choices)
    if not choices["dry_run"]:
        print_info(opened, output_format)


@click.command("add-forget-set")
@options.together(options.store, click.argument("file", required=False))
@click.option("--description", metavar="TEXT", help="How the set was chosen.")
@click.option("--key", metavar="NAME", help="The list or column to take from FILE, or COLUMN=VALUE for some rows.")
@click.option("--classes", multiple=True, metavar="A,B", help="Forget these classes, by number or name. Repeatable.")
@click.option("--sequences", metavar="IDS|FILE", help="Forget these sequences: 3,17, or A:B for A to B-1, or a file.")
@click.option("--share", type=click.FloatRange(0, 1), metavar="P", help="Forget this share at random, such as 0.1.")
@click.option("--seed", type=options.INDEX, default=0, metavar="S", help="The seed of --share.")
@options.quiet
def add_forget_set(store: str, file: str | None, classes: tuple[str, ...], sequences: Any, **choices: Any) -> None:
    """Add a forget set, and print its number. FILE holds indices or a 0/1 mask.

    \b
      easydub-store add-forget-set dub.store indices.npy
      easydub-store add-forget-set dub.store --classes cat --share 0.1
    """
    if sequences and re.fullmatch("[0-9,: ]+", sequences):
        sequences = options.parse_ids(sequences)
    opened = easydub_store.open_store(store)
    click.echo(opened.add_forget_set(file, classes=classes or None, sequences=sequences, **choices))


@click.command()
@options.together(options.store, click.argument("file"), options.quiet)
def annotate(store: str, file: str) -> None:
    """Add your own columns to the samples. FILE is a table with sample_id.

    \b
      easydub-store annotate digits.store subgroups.csv
    """
    easydub_store.open_store(store).annotate(file)
