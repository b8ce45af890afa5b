"""The training loop, its optimizer, and generation."""
