"""What a model means: names, ties, scales, vocabulary, layers, config and side files."""
