"""What a cache was made from: identities, their fingerprints, and the check of them on opening."""
