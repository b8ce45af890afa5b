"""Model shapes, the memory model and the planner. Nothing here imports torch."""
