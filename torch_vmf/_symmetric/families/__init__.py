"""The families of angles on which kernels specialise. Each is a module of formulas."""
