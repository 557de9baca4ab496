"""The operations, a file for each family. Each class has all the rules of its operation."""
