"""Fused CPU kernels for chains. Importing this package imports numba."""
