"""Processors, prompts and page rules that several model families share."""
