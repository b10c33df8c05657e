"""The GP ensemble's default recipe: whitened features, summed kernels, and tuning on held-out folds."""
