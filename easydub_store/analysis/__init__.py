"""Scores over whole ensembles: what to compare, how the work is split, and the summaries."""
