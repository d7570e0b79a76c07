"""The CUDA back end: Triton kernels.

A warm launch copies nothing to the device and never waits for it, so it can be captured in a graph.
Rows of float32 and half precision are computed in float32, since most GPUs are slow in float64.
Mind that `tl.minimum` and `tl.maximum` drop NaN on a GPU.
"""
