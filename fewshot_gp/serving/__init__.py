"""The serve command: a page to drop images on, and `POST /predict`."""
