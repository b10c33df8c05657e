"""Many runs: grids on this machine or under SLURM, and tables over their folders. Only a task imports torch."""
