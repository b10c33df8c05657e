"""The one path from images to a fitted model, and the one from images to answers."""
