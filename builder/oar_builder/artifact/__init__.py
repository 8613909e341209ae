"""Writing artifacts: compiling, publishing, packing, rebuilding and the engine cache."""
