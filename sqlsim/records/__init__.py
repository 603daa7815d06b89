"""Compares a table's rows: as vectors through the pipeline, or field by field."""
