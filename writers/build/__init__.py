"""`Cache.build`, in any number of processes."""
