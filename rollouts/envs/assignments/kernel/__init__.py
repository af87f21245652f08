"""Kernel optimization: a C function, checked against PyTorch and timed against an expert's."""
