"""Sizing a model that Ollama serves."""
