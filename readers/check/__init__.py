"""`Plan.check` and `Plan.stats`: passes over a plan that report on it."""
