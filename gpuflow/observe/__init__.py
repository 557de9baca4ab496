"""What notebooks and terminals show: summaries, drawings and progress bars."""
