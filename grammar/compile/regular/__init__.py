"""Regular languages: a pattern becomes a `tree`, then an `automaton`, and `writing` turns either into rules."""
