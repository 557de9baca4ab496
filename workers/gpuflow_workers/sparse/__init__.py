"""A rank's share of a sparse pattern: its rows, its partition, its halo and its formats."""
