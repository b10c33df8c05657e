"""Many runs from one YAML file, on this machine or as a SLURM array."""
