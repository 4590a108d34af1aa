-- Which stored rows count. {key} stands for the key columns, which are loaded as k0, k1 and so on.
--
--   keys     the version's key list: {key}, _wanted, _since, _stamp, _group, _partition
--   stored   the merged and the unmerged rows: {key}, _stamp, _digest, _base, _file, _row
--   files    _file, _start (an address), _turn (0 if merged, then one for each commit), _by_writer, _lost, _partition,
--            and _quiet: how many live rows it has that were not loaded, since no change concerns them (focus.py)
--   failures the failures and the skips, merged or not: {key}, _base, _error, _writer, _commit, _skip

-- name: judge
-- The liveness rule (SPEC 8.1). `_in_doubt` in focus.py states it again in NumPy, so change the two together.
CREATE TEMP TABLE judged AS
SELECT {key}, stored._stamp, _digest, _base, _file, _row,
    CASE
        WHEN _base < _since OR (_wanted AND stored._stamp <> keys._stamp) THEN 'dead'
        WHEN $closed AND _wanted IS NOT TRUE THEN 'unexpected'
        WHEN _lost THEN 'lost'
        ELSE 'live'
    END::ENUM('dead', 'unexpected', 'lost', 'live') AS _state
FROM stored JOIN files USING (_file) LEFT JOIN keys USING ({key});

-- name: find_missing
DROP TABLE stored;
CREATE TEMP VIEW live AS FROM judged WHERE _state = 'live';
-- A skip ends as a row does, when its key's `_since` is above its `_base`. A live row overrules a skip.
CREATE TEMP TABLE skipped AS
SELECT {key}, arg_max(_error, _commit) AS _reason, max(_base) AS _base, any_value(_partition) AS _partition
FROM (FROM failures WHERE _skip) JOIN keys USING ({key}) ANTI JOIN live USING ({key})
WHERE _wanted AND _base >= _since GROUP BY {key};
-- Where nothing was declared, a lost row is the only record that its key was wanted.
CREATE TEMP TABLE missing AS
FROM (
    SELECT {key}, _since, _group, _partition FROM keys WHERE _wanted
    UNION ALL
    SELECT {key}, 0, NULL, _partition
    FROM judged JOIN files USING (_file) ANTI JOIN (FROM keys WHERE _wanted) USING ({key})
    WHERE _state = 'lost'
) ANTI JOIN live USING ({key}) ANTI JOIN skipped USING ({key});
-- A failure counts while its key is missing, unless the key's rows have been ended since.
CREATE TEMP VIEW failed AS
SELECT {key}, _group, _partition, _base, _error, _writer, _commit FROM failures JOIN missing USING ({key})
WHERE _base >= _since;

-- name: count_missing
SELECT count(*) AS missing FROM missing;

-- name: missing
SELECT {key} FROM missing ORDER BY {key};

-- name: outstanding
-- Groups are encoded whole, so one missing key brings in all the keys of its group.
SELECT {key}
FROM (
    SELECT {key}, _group FROM missing WHERE _group IS NULL
    UNION ALL
    SELECT {key}, _group FROM keys SEMI JOIN missing USING (_group) WHERE _wanted
)
WHERE $ranks = 1 OR (md5_number(coalesce(_group, concat_ws(chr(31), {key}))) >> 65)::BIGINT % $ranks = $rank
ORDER BY _group, {key};

-- name: unexpected
SELECT DISTINCT {key} FROM judged WHERE _state = 'unexpected' ORDER BY {key};

-- name: choose
-- Among the live rows of one key, a commit that holds the key's whole group comes first.
CREATE TEMP TABLE rivals AS
WITH twice AS (
    SELECT {key}, _digest, _base, _file, _row, _turn, _by_writer, _group
    FROM live SEMI JOIN (SELECT {key} FROM live GROUP BY ALL HAVING count(*) > 1) USING ({key})
    JOIN files USING (_file) LEFT JOIN keys USING ({key})
), members AS (
    SELECT {key}, _group, count(*) OVER (PARTITION BY _group) AS _size
    FROM keys SEMI JOIN twice USING (_group) WHERE _wanted
), whole AS (
    SELECT _group, _turn, count(DISTINCT ({key})) = any_value(_size) AS _whole
    FROM live JOIN members USING ({key}) JOIN files USING (_file) GROUP BY _group, _turn
)
SELECT {key}, _file, _row,
    min(_digest) OVER same <> max(_digest) OVER same AS _differs,
    bool_or(_by_writer) OVER same AS _disputed,
    row_number() OVER (PARTITION BY {key} ORDER BY
        CASE $prefer WHEN 'first' THEN _turn WHEN 'last' THEN -_turn END,
        CASE $prefer WHEN 'last' THEN [-_file, -_row] END,
        _whole DESC NULLS LAST, _turn > 0, _base, _file, _row
    ) AS _rank
FROM twice LEFT JOIN whole USING (_group, _turn)
WINDOW same AS (PARTITION BY {key});

-- name: chosen
CREATE TEMP VIEW chosen AS FROM live ANTI JOIN (FROM rivals WHERE _rank > 1) USING (_file, _row);

-- name: chosen_in_whole_groups
CREATE TEMP VIEW chosen AS
FROM live ANTI JOIN (FROM rivals WHERE _rank > 1) USING (_file, _row)
ANTI JOIN (FROM keys SEMI JOIN missing USING (_group)) USING ({key});

-- name: conflicts
SELECT {key}, list(_file ORDER BY _file) AS _files FROM rivals WHERE _differs AND _disputed GROUP BY ALL ORDER BY ALL;

-- name: duplicates
SELECT count(*) AS dropped, count(*) FILTER (_differs) AS differing FROM rivals WHERE _rank > 1;

-- name: kept_by_file
SELECT _file, _quiet + coalesce(_rows, 0) AS _rows
FROM files LEFT JOIN (SELECT _file, count(*) AS _rows FROM chosen GROUP BY _file) USING (_file) ORDER BY _file;

-- name: dropped
SELECT _start + _row AS _address FROM (FROM judged WHERE _file IN (SELECT unnest($thinned::BIGINT[])))
ANTI JOIN chosen USING (_file, _row) JOIN files USING (_file) ORDER BY _address;

-- name: chosen_index
SELECT {key}, _stamp, _digest, _base, _file, _row FROM chosen ORDER BY {key};

-- name: chosen_addresses
SELECT _start + _row AS _address FROM chosen JOIN files USING (_file) ORDER BY _address;

-- name: sorted
FROM stored ORDER BY {key};

-- name: keys_in_files
SELECT {key}, _file FROM judged WHERE _state IN ('live', 'lost') AND _file IN (SELECT unnest($files::BIGINT[])) ORDER BY _file, {key};

-- name: skipped
SELECT {key}, _reason, _base FROM skipped ORDER BY {key};

-- name: failed
SELECT {key}, arg_max(_error, _commit), arg_max(_writer, _commit) FROM failed GROUP BY {key} ORDER BY {key};

-- name: counts
SELECT
    (SELECT count(DISTINCT ({key})) FROM live) + (SELECT coalesce(sum(_quiet), 0)::BIGINT FROM files) AS done,
    (SELECT count(DISTINCT ({key})) FROM failed) AS failed,
    (SELECT count(*) FROM skipped) AS skipped,
    (SELECT count(DISTINCT ({key})) FROM judged WHERE _state = 'unexpected') AS unexpected;

-- name: by_partition
SELECT _partition, sum(_done)::BIGINT AS done, sum(_missing)::BIGINT AS missing, sum(_failed)::BIGINT AS failed
FROM (
    SELECT _partition, count(*) AS _done, 0 AS _missing, 0 AS _failed FROM chosen JOIN files USING (_file) GROUP BY 1
    UNION ALL
    SELECT _partition, _quiet, 0, 0 FROM files WHERE _quiet > 0
    UNION ALL
    SELECT _partition, 0, count(*), 0 FROM missing GROUP BY 1
    UNION ALL
    SELECT _partition, 0, 0, count(DISTINCT ({key})) FROM failed GROUP BY 1
)
GROUP BY 1 ORDER BY 1;

-- name: find_work
-- `todo` is a build's work list: {key}, _stamp, _at (its place in key order) and _place (as it was given).
-- If another build has changed a key's stamp since, that build encodes the key.
CREATE TEMP TABLE work AS
WITH mine AS (
    SELECT {key}, _at, _place, _group FROM todo JOIN keys USING ({key})
    WHERE _wanted AND (todo._stamp IS NULL OR todo._stamp = keys._stamp)
), lacking AS (
    FROM mine SEMI JOIN missing USING ({key})
), tried AS (
    SELECT {key}, bool_or(list_contains($company::VARCHAR[], _writer)) AS _now FROM failed GROUP BY ALL
)
SELECT _at, _place, _place AS _head, _now IS NOT NULL AS _tried, _now IS TRUE AS _given_up
FROM lacking LEFT JOIN tried USING ({key}) WHERE _group IS NULL
UNION ALL
SELECT _at, _place, min(_place) OVER together, bool_or(_now IS NOT NULL) OVER together, bool_or(_now IS TRUE) OVER together
FROM mine SEMI JOIN lacking USING (_group) LEFT JOIN tried USING ({key})
WINDOW together AS (PARTITION BY _group);

-- name: work_counts
-- The work list has $rows rows. Those of its keys that are not in `todo` are quiet (focus.py).
SELECT count(*) FILTER (NOT _given_up) AS rows, count(*) FILTER (NOT _tried) AS fresh, count(*) FILTER (_given_up) AS failed,
    (SELECT count(*) FROM skipped SEMI JOIN todo USING ({key}) ANTI JOIN (FROM todo SEMI JOIN work USING (_at)) USING ({key}))
        AS skipped,
    (SELECT count(*) FROM keys ANTI JOIN todo USING ({key}) WHERE _wanted)
        + greatest(0, (SELECT coalesce(sum(_quiet), 0)::BIGINT FROM files) - $rows + (SELECT count(*) FROM todo)) AS unnamed
FROM work;

-- name: work
-- Keys that have failed before come last, so that they cannot keep a build from the others.
SELECT _at, _place = _head AS _first FROM work WHERE NOT _given_up ORDER BY _tried, _head, _place;

-- name: given_up
-- The keys of `work` that failed in this build, with their last errors.
SELECT {key}, arg_max(_error, _commit), max(_base)
FROM failed SEMI JOIN (FROM todo SEMI JOIN (FROM work WHERE _given_up) USING (_at)) USING ({key})
GROUP BY {key} ORDER BY {key};

-- name: any_row
SELECT EXISTS (FROM live) OR EXISTS (FROM files WHERE _quiet > 0) AS found;

-- name: skipped_of
-- `named` is {key}. A retry makes failures of these skips, in version $next.
SELECT {key}, $next, _reason, '', '', false FROM skipped SEMI JOIN named USING ({key}) ORDER BY {key};
