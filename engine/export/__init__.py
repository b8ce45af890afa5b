"""From a run to files that other programs use: an adapter, a merged model, or GGUF."""
