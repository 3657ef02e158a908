"""The report's plots, for your own figures. Each takes `Scores` and an optional matplotlib `ax`."""

from easydub_store.output.report.plots.cost import compute_against_klom
from easydub_store.output.report.plots.floor import floor_against_models
from easydub_store.output.report.plots.heat_map import heat_map
from easydub_store.output.report.plots.samples import distribution, margin_histograms

__all__ = ["compute_against_klom", "distribution", "floor_against_models", "heat_map", "margin_histograms"]
