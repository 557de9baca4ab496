"""The engine on a Dask cluster: its group, the admission of its gangs, and their recovery."""
