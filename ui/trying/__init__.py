"""Builds the Try tab, which is a chat with a run's model."""
