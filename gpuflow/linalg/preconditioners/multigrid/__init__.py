"""Algebraic multigrid: the hierarchy, where it lies, and its cycle."""
