"""A user's own labelled images: folders, label files, and screening them."""
