"""What the labelling page and the serving page share: access control, the socket, scripts and styles."""
