"""GGUF, the file that llama.cpp, Ollama and LM Studio load, with the prompt format that goes with it."""
