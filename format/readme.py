"""The README in every cache's folder, for people who come upon it without featcache."""

from __future__ import annotations

README = "README.md"
TITLE = "# A featcache cache\n"
NEWEST_ROWS = """\
SET VARIABLE cache = '.';  -- This folder. Write *, ? and [ in its path as [*], [?] and [[].
SET VARIABLE head = (
    SELECT arg_max(content, filename)::JSON FROM read_text(getvariable('cache') || '/versions/*.json'));
SET VARIABLE file_list = (
    SELECT CASE WHEN (head ->> '$.snapshot') IS NOT NULL
                 AND (head ->> '$.snapshot.keys') IS NOT DISTINCT FROM (head ->> '$.keys.path')
                THEN head ->> '$.snapshot.files.path' ELSE error('The cache is incomplete.') END
    FROM (SELECT getvariable('head') AS head));
SET VARIABLE files = (
    SELECT list(getvariable('cache') || '/' || path)
    FROM read_parquet(getvariable('cache') || '/' || getvariable('file_list'), hive_partitioning = false));
SELECT * FROM read_parquet(getvariable('files'), hive_partitioning = false, can_have_nan = true);
"""
TEXT = f"""{TITLE}
This folder holds rows in Parquet files, one row for each key. `cache.json` lists the columns.

**Do not glob `data/`.** It also holds rows that were replaced, deleted or written twice, and nothing in those
files marks them. Only the files of the newest snapshot, which `versions/` names, hold exactly the current rows.

In Python, `featcache.open(folder)` reads them. `featcache copy FOLDER NEW_FOLDER` writes a copy that is safe to glob.
Without featcache, run this in DuckDB:

```sql
{NEWEST_ROWS}```

A tensor is stored flat, as a list or as bytes. `cache.json` gives its dtype, shape and encoding.
"""
