"""CDKT's baselines, which learn from episodes."""
