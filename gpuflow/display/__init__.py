"""What a notebook shows: HTML summaries, and drawings of graphs. It is imported on first use."""
