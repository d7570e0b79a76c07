"""What every distribution is built from: the op, rows, validation and the base classes."""
