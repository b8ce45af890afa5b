"""Keeps each piece of the user's work apart: a project has a name, a goal, data, a model and its runs."""
