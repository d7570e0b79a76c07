"""Numerics on finite float64 tensors, with no autograd. `frames` and `rotations` have one API."""
