"""The angle of a `Saw`, by adaptive quadrature."""
