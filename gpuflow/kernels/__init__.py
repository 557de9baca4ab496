"""Kernels written in plain Python, and the ways to run them."""
