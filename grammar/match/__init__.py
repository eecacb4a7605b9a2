"""Following one answer through its grammar: masks, pooling, forced text and the final check."""
