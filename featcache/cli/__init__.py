"""The `featcache` command: argument parsing and printing."""
