"""Builds the Try tab, and generates what it shows."""
