"""What the journal keeps of a job, and how it thins it. The daemon and the report share this, so it needs no numpy."""
