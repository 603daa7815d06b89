"""Generators for the files that are written from the code. They do not ship."""
