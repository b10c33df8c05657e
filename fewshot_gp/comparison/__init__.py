"""Tables and figures over many runs. It reads run folders, and imports neither torch nor Lightning."""
