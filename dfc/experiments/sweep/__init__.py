"""`dfc sweep`: a grid of jobs, run on this machine or through SLURM."""
