"""The graph of pending values, and how it is traced and run."""
