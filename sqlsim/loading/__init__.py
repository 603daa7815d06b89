"""Loads ratings and labels from files, data frames and Python objects.

    input → RawTable → RatingColumns → StagingTable → distinct pairs → the database

A reader converts an input to a `RawTable`, and a layout maps its cells to users, items and ratings.
Parsing and validation run in a private workspace, so the user's database sees either one
transaction or nothing.
"""
