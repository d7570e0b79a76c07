"""Densities whose log is quadratic on a sphere: Bingham's, Kent's, and that of a rotation."""
