"""Speculative decoding: the drafters, and the controller that turns them off when they do not pay."""
