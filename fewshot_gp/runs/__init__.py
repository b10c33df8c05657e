"""A run: its command line, its folder and its life cycle."""
