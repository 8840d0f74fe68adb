"""Read-only reports on checkpoints: contents, hashes and differences."""
