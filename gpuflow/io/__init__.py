"""Reads and writes matrices and vectors on the host, and reads edge lists on the workers."""
