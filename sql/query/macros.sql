-- The macros of every featcache connection. Plain DuckDB SQL: `.read macros.sql` gives them to the DuckDB shell.
--
-- DuckDB pastes a macro's arguments into its body, where a column of the body could take the place of the
-- caller's column of the same name. So the bodies' own names start with an underscore, and the names of results
-- are given from outside, where no argument can see them.

-- `value` as a BIGINT, or an error that names it. A plain cast would round.
CREATE TEMP MACRO _whole(value, lowest, name) AS
    CASE WHEN value >= lowest AND value = value::BIGINT THEN value::BIGINT
    ELSE error(concat(name, ' must be a whole number, ', lowest, ' or more, not ', ifnull(value::VARCHAR, 'NULL')))
    END;


-- Half-open spans of `size` elements out of `n`, one every `step`:  FROM e, windows(e.T, 16, 4) w
-- With `tail`, one short window follows at the next multiple of `step` where the others leave the end uncovered.
-- An unnest in the select list keeps the order of the caller's rows; range() in FROM would become a hash join.
CREATE TEMP MACRO _windows(n, size, step, tail) AS TABLE
    SELECT * FROM (
        SELECT _start, least(_start + size, n)
        FROM (
            SELECT unnest(range(
                0, CASE WHEN tail THEN least(n, greatest(1, n - size + step)) ELSE n - size + 1 END, step
            )) AS _start
        )
    ) AS _spans(start, stop);

CREATE TEMP MACRO windows(n, size, step, tail := false) AS TABLE
    FROM _windows(
        _whole(ifnull(n, 0), 0, 'windows: n'), _whole(size, 1, 'windows: size'), _whole(step, 1, 'windows: step'), tail
    );


-- A DOUBLE in [0, 1) that depends on nothing but the text of its arguments:  WHERE rand(0, speaker) < 0.1
-- Each argument is cast to VARCHAR and written as its length in UTF-8 bytes, a colon and the text; NULL is a colon
-- alone. The MD5 digest of these, end to end, is read as a little-endian 128-bit integer. Its top 53 bits, divided
-- by 2^53, are the result.
CREATE TEMP MACRO _field(value) AS concat(strlen(value::VARCHAR), ':', value::VARCHAR);
CREATE TEMP MACRO _uniform(text) AS (md5_number(text) >> 75)::BIGINT / 9007199254740992::DOUBLE;

CREATE TEMP MACRO rand
    (seed) AS _uniform(_field(seed)),
    (seed, a) AS _uniform(concat(_field(seed), _field(a))),
    (seed, a, b) AS _uniform(concat(_field(seed), _field(a), _field(b))),
    (seed, a, b, c) AS _uniform(concat(_field(seed), _field(a), _field(b), _field(c))),
    (seed, a, b, c, d) AS _uniform(concat(_field(seed), _field(a), _field(b), _field(c), _field(d))),
    (seed, a, b, c, d, e) AS _uniform(concat(_field(seed), _field(a), _field(b), _field(c), _field(d), _field(e))),
    (seed, a, b, c, d, e, f) AS
        _uniform(concat(_field(seed), _field(a), _field(b), _field(c), _field(d), _field(e), _field(f)));


-- The documents of the table or CTE `source`, end to end in the order of its rows, cut into rows of `size`
-- elements:  FROM pack(documents, doc, T, 2048)
-- A row lists the `ids` of its documents and the half-open span, `starts` to `stops`, that it takes from each.
-- Empty documents are skipped. `tail` keeps the short last row.
CREATE TEMP MACRO _pack(source, _pack_id, _pack_n, _pack_size, _pack_tail) AS TABLE
    SELECT * FROM (
        SELECT
            _sequence,
            list_transform(_pieces, lambda _piece: _piece._id),
            list_transform(_pieces, lambda _piece: greatest(_offset - _piece._begin, 0)),
            list_transform(_pieces, lambda _piece: least(_offset + _size, _piece._end) - _piece._begin)
        FROM (
            SELECT
                _sequence, _size, _sequence * _size AS _offset,
                list_sort(list({_begin: _end - _n, _end: _end, _id: _id})) AS _pieces
            FROM (
                SELECT *, unnest(range((_end - _n) // _size, (_end - 1) // _size + 1)) AS _sequence
                FROM (
                    SELECT *, (sum(_n) OVER (ROWS UNBOUNDED PRECEDING))::BIGINT AS _end
                    FROM (SELECT _pack_id AS _id, _pack_n AS _n, _pack_size AS _size FROM query_table(source))
                    WHERE _n > 0
                )
            )
            GROUP BY _sequence, _size
            HAVING _pack_tail OR max(_end) >= (_sequence + 1) * _size
        )
    ) AS _packed(sequence, ids, starts, stops)
    ORDER BY 1;

CREATE TEMP MACRO pack(source, id, n, size, tail := false) AS TABLE
    FROM _pack(source, id, _whole(ifnull(n, 0), 0, 'pack: n'), _whole(size, 1, 'pack: size'), tail);


-- Tensors stored as little-endian bytes, as flat lists of numbers:  list_avg(from_bfloat16(frames))
-- The list of one element has the argument computed once for each row, not once for each number.
CREATE TEMP MACRO from_uint8(blob) AS
    list_transform([blob], lambda _bytes:
        list_transform(range(1, octet_length(_bytes) + 1), lambda _at: _bytes[_at:_at]::BIT::UTINYINT)
    )[1];

CREATE TEMP MACRO from_uint16(blob) AS
    list_transform([blob], lambda _bytes:
        CASE WHEN octet_length(_bytes) % 2 = 1
        THEN error(concat('A 16-bit tensor cannot have ', octet_length(_bytes), ' bytes. Check the column''s dtype.'))
        ELSE list_transform(
            list_transform(range(1, octet_length(_bytes), 2), lambda _at: _bytes[_at:_at + 1]::BIT::USMALLINT),
            lambda _swapped: (_swapped >> 8) | ((_swapped & 255) << 8)
        ) END
    )[1];

CREATE TEMP MACRO from_bool(blob) AS list_transform(from_uint8(blob), lambda _bits: _bits <> 0);
CREATE TEMP MACRO from_int8(blob) AS
    list_transform(from_uint8(blob), lambda _bits: (xor(_bits::INTEGER, 128) - 128)::TINYINT);
CREATE TEMP MACRO from_int16(blob) AS
    list_transform(from_uint16(blob), lambda _bits: (xor(_bits::INTEGER, 32768) - 32768)::SMALLINT);

-- Bit patterns with a sign, `e` bits of exponent and `m` of mantissa, as FLOATs, which hold them all exactly.
-- Without the sign, `infinity` is that value's pattern (NULL if the format has none), and NaNs start at `nan`.
-- Where `nan` is NULL, the only NaN is the pattern of negative zero.
CREATE TEMP MACRO _floats(patterns, e, m, bias, infinity, nan) AS
    list_transform(patterns, lambda _bits: (
        CASE WHEN _bits >> (e + m) = 1 THEN -1 ELSE 1 END * CASE
            WHEN ifnull(_bits % (1 << (e + m)) >= nan, _bits = 1 << (e + m)) THEN 'NaN'::DOUBLE
            WHEN _bits % (1 << (e + m)) = infinity THEN 'Infinity'::DOUBLE
            WHEN (_bits >> m) % (1 << e) = 0 THEN (_bits % (1 << m)) * pow(2, 1 - bias - m)
            ELSE (_bits % (1 << m) + (1 << m)) * pow(2, (_bits >> m) % (1 << e) + (-bias - m))
        END
    )::FLOAT);

CREATE TEMP MACRO from_bfloat16(blob) AS _floats(from_uint16(blob), 8, 7, 127, 32640, 32641);
CREATE TEMP MACRO from_float16(blob) AS _floats(from_uint16(blob), 5, 10, 15, 31744, 31745);
CREATE TEMP MACRO from_float8_e4m3fn(blob) AS _floats(from_uint8(blob), 4, 3, 7, NULL, 127);
CREATE TEMP MACRO from_float8_e4m3fnuz(blob) AS _floats(from_uint8(blob), 4, 3, 8, NULL, NULL);
CREATE TEMP MACRO from_float8_e5m2(blob) AS _floats(from_uint8(blob), 5, 2, 15, 124, 125);
CREATE TEMP MACRO from_float8_e5m2fnuz(blob) AS _floats(from_uint8(blob), 5, 2, 16, NULL, NULL);


-- A tensor with encoding="int8", as a flat list of FLOATs:  from_scaled_int8(hidden, 768, 'bfloat16')
-- `width` is the size of its last axis. The values are rounded to `dtype`, the declared one, as every reader does.
CREATE TEMP MACRO _line_bytes(width) AS width + (width + 31) // 32 * 2;

-- `value` rounded to `digits` binary digits, but to no less than a multiple of 2^`finest`.
CREATE TEMP MACRO _rounded(value, digits, finest) AS
    CASE WHEN value = 0 THEN 0 ELSE list_transform(
        [pow(2, greatest(floor(log2(abs(value))) + 1 - digits, finest))], lambda _unit: round_even(value / _unit, 0) * _unit
    )[1] END;

CREATE TEMP MACRO _scaled_block(block) AS
    flatten(list_transform(from_bfloat16(block[1:2]::BLOB), lambda _scale:
        list_transform(from_int8(block[3:]::BLOB), lambda _level: _level * _scale::DOUBLE)
    ));

CREATE TEMP MACRO _scaled_lines(stored, size) AS
    flatten(list_transform(range(0, octet_length(stored::BLOB), greatest(size, 1)), lambda _line:
        flatten(list_transform(
            list_transform(range(0, size, 34), lambda _from: stored[_line + _from + 1:_line + least(_from + 34, size)]),
            lambda _block: _scaled_block(_block)
        ))
    ));

CREATE TEMP MACRO from_scaled_int8(blob, width, dtype) AS
    list_transform([{_stored: blob::BLOB, _size: _line_bytes(width::BIGINT), _dtype: dtype}], lambda _given: CASE
        WHEN _given._stored IS NULL THEN NULL
        WHEN ifnull(_given._dtype NOT IN ('float32', 'float16', 'bfloat16'), true)
        THEN error('from_scaled_int8: dtype must be the declared one: ''float32'', ''float16'' or ''bfloat16''.')
        WHEN octet_length(_given._stored) = 0 THEN []
        WHEN ifnull(_given._size < 1 OR octet_length(_given._stored) % greatest(_given._size, 1) > 0, true)
        THEN error(concat(
            'from_scaled_int8: a tensor of ', octet_length(_given._stored), ' bytes cannot have that width. ',
            'Give the size of its last axis, and check that its encoding is int8.'
        ))
        ELSE list_transform(_scaled_lines(_given._stored, _given._size), lambda _exact: CASE _given._dtype
            WHEN 'float16' THEN _rounded(_exact, 11, -24) WHEN 'bfloat16' THEN _rounded(_exact, 8, -133) ELSE _exact
        END::FLOAT)
    END)[1];
