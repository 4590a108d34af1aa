"""A snapshot's rows as arrays, by key or by address."""
