"""The export section of the Try tab."""
