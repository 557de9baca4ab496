"""The graph's IR, with its printer, checker and interpreter."""
