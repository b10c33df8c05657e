"""From files to labelled images, features and episodes."""
