-- Two key indexes, `before` and `after`, compared. {key} stands for the key columns.

-- name: changes
SELECT {key}, CASE WHEN before._digest IS NULL THEN 'added' WHEN after._digest IS NULL THEN 'removed' ELSE 'changed' END
FROM before FULL JOIN after USING ({key})
WHERE before._digest IS NULL OR after._digest IS NULL OR ($rows AND before._digest <> after._digest)
ORDER BY ALL;
