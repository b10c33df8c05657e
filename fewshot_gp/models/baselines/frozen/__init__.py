"""The GP ensemble's baselines, which fit on frozen features."""
