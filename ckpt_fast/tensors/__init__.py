"""What tensors there are, and how the lazy ones are worked out."""
