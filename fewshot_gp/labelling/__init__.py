"""The labelling page: the photos of a folder, their labels on disk, a model that follows them, and the server."""
