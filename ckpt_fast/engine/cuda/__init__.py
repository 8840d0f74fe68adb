"""The GPU back end. Importing it needs no GPU and no compiler."""
