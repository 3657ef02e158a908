"""Per-sample work on whole ensembles: planned in blocks, run on threads or Dask, and summarised."""
