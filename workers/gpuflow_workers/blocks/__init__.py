"""A matrix as blocks of rows in the workers' host memory, and what a gang computes from them."""
