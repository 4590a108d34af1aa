"""A plan's examples, and plans that are made from other plans."""
