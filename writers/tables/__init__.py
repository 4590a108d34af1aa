"""People's input tables, from objects and from text files, as Arrow tables."""
