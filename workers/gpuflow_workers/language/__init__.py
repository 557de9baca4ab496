"""The kernel language: its IR, its types, and its translation to C and CUDA C++."""
