"""How much context and how many tokens fit. Pure arithmetic."""
