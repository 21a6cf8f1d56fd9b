"""Many hosts: queries to Prometheus, and captures through Slurm, ssh or kubectl."""
