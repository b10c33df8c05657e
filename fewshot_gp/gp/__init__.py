"""The Gaussian-process mathematics. Tensors in, tensors out."""
