"""Turns the kernel IR into source that compiles as C and as CUDA C++."""
