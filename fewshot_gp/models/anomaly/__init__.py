"""Finding defects from good images alone: a GP on patch features, its baselines, and their p-values."""
