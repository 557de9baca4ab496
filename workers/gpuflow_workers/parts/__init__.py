"""The building blocks of a runtime, each of which users can also use alone."""
