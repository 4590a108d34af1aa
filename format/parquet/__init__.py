"""One data file: its pages and footer, written and read."""
