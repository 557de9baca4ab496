"""The record of jobs and workers, and its three faces: a page, Prometheus and progress bars."""
