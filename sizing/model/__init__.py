"""What a model's files say of its weights and its cache."""
