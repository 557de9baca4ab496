"""Eigenvalues and singular values, by Lanczos, Krylov-Schur and LOBPCG."""
