"""What training minimises. `objective.py` has the protocol, `accumulation.py` runs one, and each has a file."""
