"""The store on disk or at a URL: manifests, segments, tables and commits. docs/format.md is the specification."""
