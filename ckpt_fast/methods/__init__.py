"""Ways to combine checkpoints. Each writes a plan and touches no tensor data."""
