"""Metrics, and the callback that feeds them every method's predictions."""
