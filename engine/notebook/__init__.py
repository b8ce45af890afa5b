"""A streamed model for notebooks that are written for Unsloth and TRL."""
