"""The report's plots. Each takes `Scores` and an optional matplotlib `ax`, and returns the axes.

Where a forget set has scores at several model counts, a plot shows the commonest and names it.
"""
