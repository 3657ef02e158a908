"""Looking after a whole store: copying, verifying, repairing, compacting and pruning."""
