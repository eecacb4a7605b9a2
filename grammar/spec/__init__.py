"""What users write: constraints and Python types, held to their limits."""
