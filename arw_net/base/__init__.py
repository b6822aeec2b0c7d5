"""Errors, seeded streams, named components, and users' files and code."""
