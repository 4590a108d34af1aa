"""What the commands share: options, paths, descriptions of caches, and printing."""
