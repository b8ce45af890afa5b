"""The run folder and the process that fills it."""
