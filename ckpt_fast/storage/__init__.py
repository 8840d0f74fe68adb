"""Where bytes are kept: local files, paths, and atomic publishing."""
