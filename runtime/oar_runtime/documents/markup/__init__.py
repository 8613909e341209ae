"""Parsers and writers for the markup that models produce: Markdown, HTML tables, OTSL and JSON records."""
