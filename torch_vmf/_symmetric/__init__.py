"""Distributions whose density depends only on the angle from one direction."""
