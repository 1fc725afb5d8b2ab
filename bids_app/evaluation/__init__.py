"""Splits, nested validation, metrics, permutation tests and cohort statistics."""
