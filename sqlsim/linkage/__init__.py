"""Record linkage: decides which rows are the same entity. `pipeline.py` is the entry point."""
