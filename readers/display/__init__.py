"""What is in a cache or a plan, for people: as plain values, as text, as HTML and as charts."""
