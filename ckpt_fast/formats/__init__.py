"""File formats: where each tensor lies, and how a checkpoint is laid out."""
