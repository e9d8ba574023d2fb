"""Algorithms, metrics and kernels. Arrays in, arrays out; no database code."""
