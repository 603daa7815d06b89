"""Computation on many pairs: the executor, the workspace, the planner and its plans."""
