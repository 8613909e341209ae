"""The comparison of an artifact with a reference implementation."""
