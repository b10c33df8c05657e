"""Metrics, the callbacks that feed them every method's predictions, and plots."""
