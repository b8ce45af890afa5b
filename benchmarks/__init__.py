"""Every figure of speed, memory and accuracy. Run from the repository's root, as `python -m benchmarks.NAME`."""
