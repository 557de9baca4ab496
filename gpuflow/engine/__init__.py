"""Where programs run: in this process, on a Dask cluster, or in the interpreter."""
