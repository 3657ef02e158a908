"""A request in, Arrow out: selection, measures, SQL and views."""
