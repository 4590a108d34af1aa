"""`fc.cached`: a dataset as a build's work list and loader, and the encoder's first results as its schema."""
