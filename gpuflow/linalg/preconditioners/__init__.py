"""Approximate inverses, as operators that are built once."""
