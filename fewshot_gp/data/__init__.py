"""Data sets, splits, episodes, caches and DataModules."""
