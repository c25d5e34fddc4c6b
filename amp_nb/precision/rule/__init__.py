"""16 bits by rule: inside a model, an op stays in 16 bits only if it is known to be safe there."""
