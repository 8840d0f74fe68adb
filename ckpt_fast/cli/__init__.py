"""The `ckpt-fast` command."""
