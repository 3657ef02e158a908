"""The report's plots, for your own figures. Each takes `Scores`, and returns the matplotlib axes that it drew on."""

from typing import TYPE_CHECKING

import numpy as np

from easydub_store._base.messages import StoreError
from easydub_store.output.report import charts
from easydub_store.output.report.contents import Contents
from easydub_store.output.report.drawing import draw
from easydub_store.query.scores import Scores
from easydub_store.storage.keys import PRETRAIN

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "compute_against_klom",
    "distribution",
    "floor_against_models",
    "heat_map",
    "margin_histograms",
    "memory_against_epochs",
]


def heat_map(scores: Scores, split: str = "forget", ax: "Axes | None" = None) -> "Axes":
    """Draw each method's KLOM at 100 against 100 on each forget set: the first 30 rows of the overall table.

    An estimate is marked "≈". A score that its row's warning makes misleading is grey, and marked "†".

    Args:
        scores: What `Store.klom`, `Store.score` or `Store.report` returned.
        split: "retain", "forget", "val", or "average" for the mean of the three.
        ax: The axes to draw on. By default new ones, in a figure that fits their labels.
    """
    contents = Contents.of(scores)
    return draw(charts.heat_map(contents, contents.overall, split), ax)


def compute_against_klom(
    scores: Scores, forget_set: int | None, split: str = "forget", ax: "Axes | None" = None
) -> "Axes":
    """Draw each method's cost against its KLOM at 100 against 100, with the Pareto front and the floor.

    Bars are one standard error. An estimate is a ring. A misleading score is a cross, and is kept off the front.

    Args:
        forget_set: The forget set's number, or None for the mean over all sets.
        scores, split, ax: As for `heat_map`.
    """
    contents = Contents.of(scores)
    return draw(charts.cost_chart(contents, contents.board(forget_set), split), ax)


def memory_against_epochs(scores: Scores, forget_set: int, ax: "Axes | None" = None) -> "Axes":
    """Draw `memory_left` after each epoch of the relearning runs, or else of each method that has several epochs.

    A relearning run is one that `unlearn(start_from=...)` began from a method of the same forget set. Its curve
    starts at that method, if `scores` has it.

    Args:
        forget_set: The forget set's number.
        scores, ax: As for `heat_map`.
    """
    contents = Contents.of(scores)
    if not (plots := charts.memory_charts(contents, contents.board(forget_set))):
        raise StoreError(f"No method of these scores has `memory_left` at several epochs on forget set {forget_set}.")
    return draw(plots[0], ax)


def distribution(scores: Scores, forget_set: int, split: str = "forget", ax: "Axes | None" = None) -> "Axes":
    """Draw the share of samples at or under each KLOM, for the best methods, doing nothing and a perfect method.

    These are measured scores, which depend on the numbers of models. The plot keeps to the commonest, and names them.

    Args:
        forget_set: The forget set's number.
        split: "retain", "forget" or "val".
        scores, ax: As for `heat_map`.
    """
    contents = Contents.of(scores)
    return draw(charts.distribution_chart(contents, contents.board(forget_set), split), ax)


def margin_histograms(
    scores: Scores,
    forget_set: int,
    sample_id: int,
    method: str = PRETRAIN,
    epoch: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw one sample's margins under a method and under the oracles, in KLOM's own 20 bins.

    Args:
        forget_set: The forget set's number.
        sample_id: The sample.
        method: A method that `scores` has.
        epoch: Its epoch, if it has several.
        scores, ax: As for `heat_map`.
    """
    contents = Contents.of(scores)
    key = contents.catalog.find(method, forget_set, epoch)
    rows = [row for row in contents.board(forget_set).rivals if row.pair.unlearned.key == key]
    if not rows or not contents.catalog.held(key).has(np.array(sample_id)):
        raise StoreError(f"These scores have no sample {sample_id} for {key}.")
    return draw(charts.histogram_charts(contents, rows[0], [int(sample_id)])[0], ax)


def floor_against_models(scores: Scores, ax: "Axes | None" = None) -> "Axes":
    """Draw what a perfect method scores with each number of models, and where these scores stand.

    One curve has as many oracles as models. Any other number of oracles that `scores` has gets a curve too.

    Args:
        scores, ax: As for `heat_map`.
    """
    return draw(charts.floor_charts(Contents.of(scores))[0], ax)
