"""The tensor API that recipes are written in, and its translation into programs."""
