"""What the client and the workers agree on: operations, plans, splits and errors."""
