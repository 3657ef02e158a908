"""Trees of per-model files: their layouts, and a raw tree as a catalog."""
