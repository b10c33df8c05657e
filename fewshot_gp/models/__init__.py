"""What is fitted, and how it predicts: each method whole, in a folder of its own."""
