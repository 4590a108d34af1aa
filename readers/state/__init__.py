"""`fc.open` and `status`: what a cache holds now. This folder asks `sql/`, so loader workers never run it."""
