"""Collaborative filtering: rating predictions and top-N recommendations."""
