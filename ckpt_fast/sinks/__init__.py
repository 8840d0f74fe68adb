"""Where a result goes: new tensors, existing tensors, sliders and files."""
