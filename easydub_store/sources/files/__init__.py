"""Bytes to arrays and tables."""
