-- Changes to the key list, on top of ledger.sql's tables. `given` is {key}, _stamp, _group and _partition, and
-- $next is the number of the version being made. Each change fills `proposed`, and `settle` finishes it.

-- name: known
-- The key list, and the keys that have a row but no entry. With $adopt, the keys of merged rows become wanted.
CREATE TEMP TABLE known AS
SELECT {key}, _wanted IS TRUE OR ($adopt AND _merged IS TRUE) AS _wanted, coalesce(_since, 0) AS _since,
    _stamp, _group, _partition, _merged IS NOT NULL AS _stored
FROM keys FULL JOIN (
    SELECT {key}, bool_or(_turn = 0) AS _merged FROM judged JOIN files USING (_file)
    WHERE _state <> 'dead' GROUP BY ALL
) USING ({key});

-- name: declare
-- $floor is the version at which a force took effect, or 0. A key that is forced with no stamp loses its old one,
-- which would not describe the new row. A key's first stamp ends no row: a row without a stamp takes it on.
CREATE TEMP TABLE proposed AS
SELECT {key}, _named IS TRUE OR (_wanted AND NOT $prune) AS _wanted,
    CASE
        WHEN given._stamp <> known._stamp THEN $next
        WHEN _named THEN greatest(coalesce(_since, 0), $floor)
        WHEN $prune AND (_wanted OR _stored) THEN $next
        ELSE _since
    END AS _since,
    CASE WHEN _named AND $floor > _since THEN given._stamp ELSE coalesce(given._stamp, known._stamp) END AS _stamp,
    coalesce(given._group, known._group) AS _group,
    coalesce(given._partition, known._partition) AS _partition
FROM known FULL JOIN (SELECT *, true AS _named FROM given) AS given USING ({key});

-- name: revise
-- `revised` is {key}, _stamp, _ended and _dropped. $since is the `_base` of the rows that replace the ended ones.
CREATE TEMP TABLE proposed AS
SELECT {key}, coalesce(NOT _dropped, _wanted) AS _wanted,
    greatest(coalesce(_since, 0), CASE WHEN _ended THEN $since ELSE 0 END) AS _since,
    CASE WHEN _ended IS NULL THEN known._stamp ELSE revised._stamp END AS _stamp, _group, _partition
FROM known FULL JOIN revised USING ({key});

-- name: cut_groups
-- The keys that a build adds to a group without naming all the others of that group.
SELECT {key} FROM given ANTI JOIN (FROM keys WHERE _wanted) USING ({key})
SEMI JOIN (FROM proposed ANTI JOIN given USING ({key}) WHERE _wanted) USING (_group) ORDER BY {key};

-- name: regroup
-- A group's rows end when keys move into it or out of it, though not when it only gets another name. They also end
-- when a build that will encode it whole adds a key, or the old rows would outlive a skip of the group.
UPDATE proposed SET _since = $next WHERE _wanted AND _group IN (
    SELECT _now FROM (
        SELECT DISTINCT keys._group AS _was, CASE WHEN proposed._wanted THEN proposed._group END AS _now
        FROM proposed JOIN keys USING ({key}) WHERE keys._wanted
    ) QUALIFY count(_was) OVER (PARTITION BY _was) > 1 OR count(*) OVER (PARTITION BY _now) > 1
    UNION ALL
    SELECT proposed._group FROM proposed LEFT JOIN keys USING ({key}) LEFT JOIN given USING ({key})
    WHERE $building AND proposed._wanted GROUP BY 1
    HAVING count(given._group) = count(*) AND bool_or(keys._wanted IS NOT TRUE) AND count(keys._group) > 0
);

-- name: end_mixed_groups
-- No group may end up with rows for some keys and skips for others. So a group's rows end when a build is about to
-- encode the whole group for a missing key, and when keys that had no group bring rows and skips together.
UPDATE proposed SET _since = $next WHERE _wanted AND _group IN (
    SELECT proposed._group FROM proposed LEFT JOIN keys USING ({key}) LEFT JOIN given USING ({key})
    LEFT JOIN (SELECT DISTINCT {key}, true AS _has_row FROM judged WHERE _state IN ('live', 'unexpected')) USING ({key})
    LEFT JOIN (SELECT {key}, true AS _has_skip FROM skipped) USING ({key})
    WHERE proposed._wanted GROUP BY 1
    HAVING bool_or(_has_row) AND (
        ($building AND count(given._group) = count(*) AND bool_or(_has_row IS NULL AND _has_skip IS NULL))
        OR (bool_or(_has_skip) AND bool_or(keys._group IS NULL))
    )
);

-- name: unknown
SELECT {key} FROM given ANTI JOIN (FROM known WHERE _wanted OR _stored OR _since > 0) USING ({key}) ORDER BY {key};

-- name: count_held
SELECT count(*) AS held FROM known SEMI JOIN given USING ({key}) WHERE _wanted OR _stored;

-- name: invalidate
-- A delete leaves its keys unwanted, and a repair leaves them wanted.
CREATE TEMP TABLE proposed AS
SELECT {key}, CASE WHEN _named THEN $wanted ELSE _wanted END AS _wanted,
    CASE WHEN _named AND (_wanted OR _stored OR $wanted) THEN $next ELSE _since END AS _since,
    known._stamp, known._group, known._partition
FROM known FULL JOIN (SELECT DISTINCT {key}, true AS _named FROM given) USING ({key});

-- name: settle
-- Ending one key's rows ends those of its whole group. An unwanted key stays listed only to keep its old rows dead.
CREATE TEMP VIEW settled AS
SELECT {key}, _wanted, CASE WHEN _wanted THEN greatest(_since, _raised) ELSE _since END AS _since,
    CASE WHEN _wanted THEN _stamp END AS _stamp,
    CASE WHEN _wanted THEN _group END AS _group,
    CASE WHEN _wanted THEN _partition END AS _partition
FROM proposed LEFT JOIN (
    SELECT proposed._group, max(proposed._since) AS _raised FROM proposed LEFT JOIN keys USING ({key})
    WHERE proposed._since > coalesce(keys._since, 0) AND proposed._group IS NOT NULL GROUP BY 1
) USING (_group)
WHERE _wanted OR _since > 0;

-- name: difference
SELECT
    count(*) FILTER ((new._wanted, new._since, new._stamp, new._group, new._partition)
        IS DISTINCT FROM (old._wanted, old._since, old._stamp, old._group, old._partition)) > 0 AS changed,
    count(*) FILTER (new._since > old._since OR (old._wanted AND new._group IS DISTINCT FROM old._group)) > 0
        AS invalidates
FROM settled AS new LEFT JOIN keys AS old USING ({key});

-- name: settled
FROM settled ORDER BY {key};

-- name: copied_keys
-- A copy wants its `stored` rows and its `skips`, and no others. `keys` is the source's list, or empty if that is gone.
SELECT {key}, true, coalesce(_since, 0), coalesce(keys._stamp, held._stamp), _group,
    CASE WHEN $partitioned_alike THEN _partition END
FROM (SELECT {key}, _stamp FROM stored UNION ALL SELECT {key}, NULL FROM skips) AS held LEFT JOIN keys USING ({key})
ORDER BY {key};
