"""The Estimate tab, and the estimator that stands alone."""
