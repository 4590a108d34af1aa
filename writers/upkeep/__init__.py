"""The changes that lead from one version of a cache to the next."""
