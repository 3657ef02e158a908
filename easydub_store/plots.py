"""The report's plots, for your own figures. Each takes `Scores` and an optional matplotlib `ax`."""

from easydub_store.output.report.plots import (
    compute_against_klom,
    distribution,
    floor_against_models,
    heat_map,
    margin_histograms,
)

__all__ = ["compute_against_klom", "distribution", "floor_against_models", "heat_map", "margin_histograms"]
