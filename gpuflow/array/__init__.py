"""Arrays in NumPy's style, with their loops and sync points."""
