"""Shows a run's scorecard, and puts the run to work on a file."""
