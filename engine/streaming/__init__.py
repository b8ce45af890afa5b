"""The layer-streaming forward and backward passes."""
