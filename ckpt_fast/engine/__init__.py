"""Lowers plans to job tables, and runs those on the CPU or a GPU. It knows no method or format."""
