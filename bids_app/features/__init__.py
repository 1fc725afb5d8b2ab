"""Scans to named measures."""
