"""Checks before step 1, of what would otherwise fail later. docs/clusters.md lists them."""
