"""A paper's table: each method's figures with their standard errors, ranked, and the best of several settings."""
