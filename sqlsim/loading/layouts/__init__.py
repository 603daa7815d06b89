"""A layout maps the cells of a `RawTable` to users, items and ratings."""
