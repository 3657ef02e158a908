"""Every change to a store."""
