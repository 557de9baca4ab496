"""Eigen-solvers for Hermitian operators: Lanczos and LOBPCG."""
