"""From scores to probabilities. Tensors in, tensors out."""
