-- Taking in another cache, on top of ledger.sql's tables. $prefer is 'error', 'first' (ours) or 'last' (theirs).

-- name: offer
-- This runs on the other cache. All other statements run on this cache, which loads the result as `offered`.
SELECT {key}, coalesce(keys._stamp, chosen._stamp), _group, coalesce(keys._partition, files._partition),
    _digest, _start + _row, _reason, chosen._base
FROM (SELECT {key} FROM chosen UNION SELECT {key} FROM missing UNION SELECT {key} FROM keys WHERE _wanted)
LEFT JOIN keys USING ({key}) LEFT JOIN chosen USING ({key}) LEFT JOIN skipped USING ({key}) LEFT JOIN files USING (_file);

-- name: compare
-- `_news`: the other cache has a row for the key that this cache lacks.
-- `_held`: this cache has a row for the key, or a row in the key's group that the other cache lacks.
-- `_restamped`: this cache wants a stamp for the key, and the other cache has another stamp or none.
CREATE TEMP TABLE compared AS
WITH own_groups AS (
    SELECT DISTINCT coalesce(keys._group, offered._group) AS _own
    FROM live LEFT JOIN keys USING ({key}) LEFT JOIN offered USING ({key})
    WHERE offered._digest IS DISTINCT FROM live._digest
)
SELECT offered.*, _wanted, keys._stamp AS _our_stamp, keys._group AS _our_group,
    _digests IS NOT NULL OR _own IS NOT NULL AS _held,
    _address IS NOT NULL AND list_contains(_digests, _digest) IS NOT TRUE AS _news,
    keys._stamp IS NOT NULL AND offered._stamp IS DISTINCT FROM keys._stamp AS _restamped
FROM offered LEFT JOIN keys USING ({key}) LEFT JOIN own_groups ON _own = coalesce(keys._group, offered._group)
LEFT JOIN (SELECT {key}, list(_digest) AS _digests FROM live SEMI JOIN offered USING ({key}) GROUP BY ALL) USING ({key});

-- name: regrouped
SELECT {key} FROM compared WHERE _group <> _our_group ORDER BY {key};

-- name: disputed
SELECT {key} FROM compared WHERE _news AND (_held OR _restamped) ORDER BY {key};

-- name: count_news
-- `unforced` counts the rows that the other cache made before its version $floor.
SELECT count(*) AS rows, count(*) FILTER (_base < $floor) AS unforced
FROM compared WHERE _news AND ($prefer = 'last' OR NOT (_held OR _restamped));

-- name: give_offered
-- A new stamp ends a key's rows, so the other cache's stamp is taken only if no row is lost or 'last' was asked for.
CREATE TEMP TABLE given AS
SELECT {key}, CASE WHEN (NOT _held AND _our_stamp IS NULL) OR (_news AND $prefer = 'last') THEN _stamp END AS _stamp,
    coalesce(_our_group, _group) AS _group, _partition
FROM compared;

-- name: give_way
-- With 'last', this cache's losing rows end at once, since a merge may have to wait for missing keys.
MERGE INTO proposed USING (
    FROM compared WHERE (_news AND (_held OR _restamped))
        OR (_restamped AND _address IS NOT NULL AND _our_group IN (SELECT _our_group FROM compared WHERE _news))
) AS theirs USING ({key})
WHEN MATCHED THEN UPDATE SET _since = $next, _stamp = theirs._stamp;

-- name: rows_to_take
-- A group in which some key would still have no row is left as it is: missing for a build, or skipped as a whole.
WITH taken AS (
    SELECT {key}, _address, _our_group AS _group FROM compared
    WHERE _news AND NOT _restamped AND (_wanted OR NOT $closed) AND NOT (_held AND $prefer = 'first')
), rowless AS (
    SELECT _group FROM keys ANTI JOIN live USING ({key}) ANTI JOIN taken USING ({key}) WHERE _wanted
)
SELECT _address FROM taken ANTI JOIN rowless USING (_group) ORDER BY _address;

-- name: skips_to_take
-- A key whose group has rows in this cache stays missing, so that a build tries the whole group.
SELECT {key}, _reason, $base FROM compared SEMI JOIN missing USING ({key})
ANTI JOIN (SELECT _group AS _our_group FROM keys SEMI JOIN live USING ({key})) USING (_our_group)
WHERE _reason IS NOT NULL AND NOT _restamped ORDER BY {key};
