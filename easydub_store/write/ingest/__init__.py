"""A tree's files into a store's segments."""
