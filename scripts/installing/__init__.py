"""The set-up that `bootstrap.py` runs. `steps.py` reads from top to bottom, and calls the other modules."""
