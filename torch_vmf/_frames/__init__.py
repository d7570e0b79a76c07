"""Matrices with orthonormal columns."""
