"""From people's values to data files."""
