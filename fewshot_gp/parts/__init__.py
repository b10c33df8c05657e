"""Running a command over a long list of images in parts, which survive a kill and can be shared among processes."""
