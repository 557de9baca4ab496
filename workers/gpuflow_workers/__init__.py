"""What runs beside one device. Nothing here imports `gpuflow`."""

__version__ = "0.1.0"
