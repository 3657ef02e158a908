"""Leaderboards, plots and the one-page report, all made from one `Scores`."""
