"""Offline evaluation: splits, measures, confidence intervals and tuning."""
