"""Checkpoints, the plans that combine them, and the sinks that receive the result."""
