"""Everything that changes a cache: writers, builds, claims, fingerprints, upkeep and importers."""
