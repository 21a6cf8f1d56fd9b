"""The names of pods. Which pod a process is in comes from its cgroup, and what that is called from the cluster."""
