"""The TensorRT builder API: defining, compiling, reading back and replaying networks."""
