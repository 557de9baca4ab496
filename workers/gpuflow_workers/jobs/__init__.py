"""What a gang can be asked to do. Each function is one rank's `Job`."""
