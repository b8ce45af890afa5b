"""The scorecard: whether a run's model does its task better than the base model, and what it has lost on the way."""
