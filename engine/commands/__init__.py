"""The commands that have options of their own, one file for each. `cli.py` assembles them."""
