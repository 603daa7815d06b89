"""A reader converts one kind of input to a `RawTable` of rows and columns."""
