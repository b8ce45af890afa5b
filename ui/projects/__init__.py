"""Builds the Projects tab, on which the user opens, makes and looks after projects."""
