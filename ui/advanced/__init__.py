"""Builds the one Advanced panel, which lies below the Data, Estimate and Train tabs."""
