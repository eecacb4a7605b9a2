"""OpenAI's API, with the fields that llama.cpp and vLLM add to it."""
