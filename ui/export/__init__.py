"""Builds the Export tab, and carries out its exports."""
