"""One trainer each, run in a process of its own on a `Job`."""
