"""What a method has fitted, and how it predicts. Nothing here imports Lightning."""
