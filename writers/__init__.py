"""Everything that changes a cache. This folder itself holds the progress lines that writers share."""
