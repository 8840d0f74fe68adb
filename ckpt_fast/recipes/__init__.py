"""Merges by mergekit's names, from a call, a YAML recipe or a job file."""
