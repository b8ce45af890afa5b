"""The Train tab: start a run, watch it, and come back to it."""
