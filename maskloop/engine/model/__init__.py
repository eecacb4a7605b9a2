"""From a model's name to its files, its tokenizer and a running engine."""
