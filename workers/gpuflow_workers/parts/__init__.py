"""What a runtime is built of. Users can also hold each part alone."""
