-- Putting a compaction's copies in the place of a snapshot's files, which may have changed while they were copied.
-- `judged` has the rows of the copies and of the files that stay; ledger.sql goes on from `chosen`.

-- name: choose_all
CREATE TEMP VIEW chosen AS FROM judged;

-- name: choose_current
-- `stored` is the index of the newest snapshot. Each of its rows is taken from the first file that holds it.
CREATE TEMP TABLE chosen AS
SELECT judged.* FROM judged JOIN stored USING ({key}, _base, _digest) WHERE judged._stamp IS NOT DISTINCT FROM stored._stamp
QUALIFY row_number() OVER (PARTITION BY {key} ORDER BY judged._file, judged._row) = 1;
