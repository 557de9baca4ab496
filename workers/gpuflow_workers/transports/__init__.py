"""Ways to move device memory between the ranks of a gang."""
