"""The step loop, and what feeds, measures and saves it."""
