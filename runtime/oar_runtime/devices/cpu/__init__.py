"""The `cpu` device, which computes an artifact's networks and kernels with NumPy."""
