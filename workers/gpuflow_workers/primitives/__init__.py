"""Sorts, scans and exchanges over a gang, written for NumPy and CuPy alike."""
