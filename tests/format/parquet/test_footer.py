"""Our reading and writing of Parquet footers, against pyarrow's."""

import contextlib
import io
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given, settings
from hypothesis import strategies as st

from featcache.format.parquet import thrift
from featcache.format.parquet.footer import footer_size, parse_footer

COLUMNS = {
    "numbers": lambda rows: pa.array(range(rows)),
    "текст": lambda rows: pa.array([None if row % 3 else "é" * row for row in range(rows)]),
    "a.b": lambda rows: pa.array([[0.5] * (row % 4) for row in range(rows)]),
    "nested": lambda rows: pa.array([{"x": row, "y": [True]} for row in range(rows)]),
    "when": lambda rows: pa.array(range(rows), pa.timestamp("us", "UTC")),
}


@st.composite
def parquet_files(draw):
    rows, names = (
        draw(st.integers(1, 40)),
        draw(st.lists(st.sampled_from(list(COLUMNS)), min_size=1, unique=True)),
    )
    sink = io.BytesIO()
    pq.write_table(
        pa.table({name: COLUMNS[name](rows) for name in names}),
        sink,
        row_group_size=draw(st.integers(1, 40)),
        compression=draw(st.sampled_from(["none", "snappy", "zstd"])),
        data_page_version=draw(st.sampled_from(["1.0", "2.0"])),
        **{
            option: draw(st.booleans()) for option in ("use_dictionary", "write_statistics", "write_page_index")
        },
    )
    return sink.getvalue()


def footer_of(data):
    return data[-8 - footer_size(data[-8:], len(data)) : -8]


@settings(max_examples=60)
@given(parquet_files())
def test_a_footer_is_read_as_pyarrow_reads_it_and_written_back_unchanged(data):
    footer, theirs = footer_of(data), pq.ParquetFile(io.BytesIO(data))
    assert thrift.encode(thrift.decode(footer)) == footer
    ours = parse_footer(footer, len(data))
    assert list(ours.leaves) == theirs.schema_arrow.names
    assert len(ours.rows) == theirs.num_row_groups
    for at, (rows, chunks) in enumerate(zip(ours.rows, ours.chunks, strict=True)):
        group = theirs.metadata.row_group(at)
        assert (rows, len(chunks)) == (group.num_rows, group.num_columns)
        for chunk, other in zip(chunks, map(group.column, range(len(chunks))), strict=True):
            assert chunk.start == (other.dictionary_page_offset or other.data_page_offset)
            assert (chunk.size, chunk.num_values) == (other.total_compressed_size, other.num_values)
            if other.physical_type != "BOOLEAN":
                assert chunk.direct == (other.compression == "UNCOMPRESSED" and not other.has_dictionary_page)


@settings(max_examples=150)
@given(
    parquet_files(),
    st.lists(st.tuples(st.floats(0, 1), st.binary(max_size=9), st.integers(0, 9)), min_size=1, max_size=3),
)
def test_a_damaged_footer_is_refused_or_stays_inside_its_file(data, edits):
    footer = bytearray(footer_of(data))
    for place, inserted, removed in edits:
        at = int(place * len(footer))
        footer[at : at + removed] = inserted
    with contextlib.suppress(ValueError):
        chunks = [chunk for group in parse_footer(bytes(footer), len(data)).chunks for chunk in group]
        assert all(4 <= chunk.start <= chunk.start + chunk.size <= len(data) for chunk in chunks)


def test_absurd_lengths_and_depths_allocate_nothing():
    huge = thrift.varint(1 << 60)
    tracemalloc.start()
    for footer in (
        b"\x19\xfc" + huge,
        b"\x19\xf1" + huge,
        b"\x18" + huge,
        b"\x1c" * 10_000,
        b"\x16" + b"\xff" * 99,
    ):
        with contextlib.suppress(ValueError):
            raise AssertionError(parse_footer(footer, 1 << 40))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
