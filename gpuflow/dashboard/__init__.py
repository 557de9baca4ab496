"""The record of jobs and workers, which the dashboard, Prometheus and progress bars show."""
