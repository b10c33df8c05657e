"""What a method has fitted, how it predicts, and how it is saved. Nothing here imports Lightning."""
