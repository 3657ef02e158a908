"""The store as DuckDB tables that read only what a query touches."""
