"""From image files to answers, with any saved model. Nothing here imports Lightning."""
