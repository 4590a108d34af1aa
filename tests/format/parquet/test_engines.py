"""Other engines read a snapshot given only its files, just as the tables in docs/querying.md say."""

import functools
import itertools
import re
import sys

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from support import COLUMNS, row, write
from varied import ROOT, SCALARS, TENSORS, joining, plain, row_of, tensor_columns

import featcache as fc

ENGINES = ("pyarrow", "DuckDB", "Polars", "pandas", "datasets", "Spark")
each_engine = pytest.mark.parametrize(
    "engine", [pytest.param(name, marks=[pytest.mark.full] * (name == "Spark")) for name in ENGINES]
)


@functools.cache
def documented():
    """Each cell of the page's tables, by engine and by scalar type or (dtype, encoding)."""
    page, cells = (ROOT / "docs/querying.md").read_text(encoding="utf-8"), {engine: {} for engine in ENGINES}
    for head, body in re.findall(r"^(\|.*\| pyarrow \|.*)\n\|[-|]+\n((?:\|.*\n)+)", page, re.MULTILINE):
        for line in body.splitlines():
            entry = {k.strip(): v.strip() for k, v in zip(head.split("|"), line.split("|"), strict=True)}
            names, encodings = (re.findall("`(.*?)`", entry.get(title, "")) for title in ("Type", "Encoding"))
            for kind in [(name, encoding) for name in names for encoding in encodings] or names:
                for engine in ENGINES:
                    assert kind not in cells[engine]
                    cells[engine][kind] = entry[engine].replace("`", "")
    return cells


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    from pyspark.sql import SparkSession

    folder = tmp_path_factory.mktemp("spark")
    options = {
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": False,
        "spark.ui.showConsoleProgress": False,
        "spark.local.dir": str(folder),
        "spark.sql.warehouse.dir": str(folder),
        "spark.sql.session.timeZone": "UTC",
        # The queries are tiny, so compiling them costs more than it saves.
        "spark.sql.codegen.wholeStage": False,
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        session = SparkSession.builder.master("local[1]").config(map=options).getOrCreate()
    gateway = session.sparkContext._gateway
    session.sparkContext.setLogLevel("OFF")
    yield session
    session.stop()
    gateway.shutdown()
    gateway.proc.stdin.close()  # Which ends the JVM.
    gateway.proc.wait()


@pytest.fixture
def read(engine, request, tmp_path, monkeypatch):
    """The engine's usual call, from a list of files to an Arrow table."""
    if engine == "Spark":
        session = request.getfixturevalue("spark")
        return lambda files: session.read.parquet(*files).toArrow()
    if engine == "datasets":
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        import datasets

        datasets.disable_progress_bars()
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        return lambda files: datasets.Dataset.from_parquet(files, cache_dir=str(tmp_path)).with_format("arrow")[
            :
        ]
    connection = duckdb.connect(config={"autoinstall_known_extensions": False, "TimeZone": "UTC"})
    request.addfinalizer(connection.close)
    return {
        "pyarrow": pq.read_table,
        "DuckDB": lambda files: connection.read_parquet(files).to_arrow_table(),
        "Polars": lambda files: pl.scan_parquet(files).collect().to_arrow(),
        "pandas": lambda files: pa.table(pd.read_parquet(files, dtype_backend="pyarrow")),
    }[engine]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The columns, rows and two files of a cache that holds these kinds of column."""

    @functools.cache
    def make(*kinds):
        columns = {"id": int}
        for kind in kinds:
            name = "c" + re.sub(r"\W", "", str(kind))
            columns |= {name: SCALARS[kind][0]} if kind in SCALARS else tensor_columns(*kind)
        cache = fc.Cache(tmp_path_factory.mktemp("engines"), key="id", columns=columns)
        rows = [row_of(columns, key) for key in range(6)]
        for part in (rows[:2], rows[2:]):
            with cache.writer() as writer:
                writer.add_batch(part)
        return columns, rows, cache.merge().files

    return make


def element(kind):
    """The type of a column or of its list's items, whichever way Arrow lays them out."""
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    return re.sub(r"large_|_view|(?<=list<)\w+: ", "", str(kind))


def verdict(table, name, kind, rows):
    """`yes` or `as TYPE`, once every value is found to be the one that was written."""
    found, written = table.sort_by("id")[name], [row[name] for row in rows]
    values = found.to_pylist()
    if isinstance(kind, fc.Tensor):
        listed = kind.encoding == "list"
        written = [v if v is None else v.ravel().tolist() if listed else v.tobytes() for v in written]
        if kind.encoding == "zstd":
            values = [frame and zstandard.decompress(frame) for frame in values]
        kind = pa.from_numpy_dtype(np.dtype(kind.dtype)) if listed else pa.binary()
    assert values == written or plain(values) == plain(written), name
    if element(found.type) == element(kind):
        return "yes"
    alias = {"float": "float32", "double": "float64"}
    return "as " + alias.get(element(found.type), element(found.type)).replace("tz=", "")


@each_engine
def test_every_cell_of_the_tables_is_true(engine, read, stored):
    cells = documented()[engine]
    assert set(cells) == {*SCALARS, *TENSORS}
    # An engine that refuses a type refuses the file, so each such type has a cache of its own.
    doubtful = [kind for kind in cells if any(table[kind] == "no" for table in documented().values())]
    for kinds in [[kind for kind in cells if kind not in doubtful], *([kind] for kind in doubtful)]:
        columns, rows, files = stored(*kinds)
        assert len(files) == 2
        if cells[kinds[0]] == "no":
            with pytest.raises(Exception, match="PARQUET_TYPE_ILLEGAL"):
                read(files)
            continue
        table, names = read(files), iter(list(columns)[1:])
        found = {}
        for kind in kinds:
            own = itertools.islice(names, 1 if kind in SCALARS else 3)
            found[kind] = {verdict(table, name, columns[name], rows) for name in own}
        assert found == {kind: {cells[kind]} for kind in kinds}


@each_engine
def test_files_from_several_writers_and_partitions_are_one_table(read, cache):
    foreign = joining(cache)
    foreign.commit(map(row, range(9)), group_rows=2)
    foreign.commit(map(row, range(9, 18)), options={"max_rows_per_page": 2})
    write(cache, range(16, 24))
    table = read(cache.merge().files).sort_by("id")
    assert table["domain"].to_pylist() == [row(key)["domain"] for key in range(24)]
    assert table["frames"].to_pylist() == [row(key)["frames"].ravel().tolist() for key in range(24)]


@pytest.fixture
def cache(tmp_path):
    """As everywhere, but with the one column that Spark would refuse stored as the page advises."""
    columns = COLUMNS | {"pooled": fc.Tensor("float16", [4], encoding="bytes")}
    return fc.Cache(tmp_path / "cache", key="id", columns=columns, partition_by="domain")


@pytest.mark.full
def test_spark_reads_the_other_columns_of_a_file_given_their_schema(spark, snapshot):
    table = spark.read.schema("id long, T long, frames array<float>").parquet(*snapshot.files).toArrow()
    assert table.sort_by("id")["frames"].to_pylist() == [
        row(key)["frames"].ravel().tolist() for key in range(101)
    ]
