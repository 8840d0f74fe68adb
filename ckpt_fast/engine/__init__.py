"""Runs job tables on the CPU or a GPU. It knows no merge method and no file format."""
