"""Text generation through the streaming engine: the KV cache, continuous batching and sampling."""
