"""What every layer uses: errors, notices, limits, threads, and small helpers for arrays."""
