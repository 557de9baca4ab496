"""Reads and writes matrices, vectors and edge lists on the host."""
