"""The order of an epoch, its steps, and a position in it."""
