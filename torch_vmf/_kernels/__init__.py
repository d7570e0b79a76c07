"""The raw computations, which know neither distributions nor autograd."""
