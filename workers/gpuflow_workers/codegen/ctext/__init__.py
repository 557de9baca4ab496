"""Writes text that compiles as C and as CUDA C++: sources, dialects and expressions."""
