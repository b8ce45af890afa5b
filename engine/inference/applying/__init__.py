"""Puts a run's model to work on a table: an answer or a label for each row."""
