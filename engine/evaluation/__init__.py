"""How good a model is: the held-out loss, what its curve says, recall, and which checkpoint is the result."""
