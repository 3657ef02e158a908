"""Outside data in, checked arrays by sample id out."""
