"""A user's SQL over snapshots: what it may see, and which files it can skip."""
