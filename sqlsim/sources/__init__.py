"""Where vectors come from: a table's columns, its ids and their labels."""
