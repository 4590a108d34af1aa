"""The compiled kernel and its NumPy twin give the same bytes, refuse the same ranges, and outlive their files."""

import errno
import os
import resource
import signal
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

import featcache as fc
from featcache.format.memory import kernel, numpy_kernel
from featcache.format.memory.int8 import decode
from featcache.format.memory.numpy_kernel import CUT_SHORT, DAMAGED, DECODED_DTYPES
from featcache.format.parquet import thrift
from featcache.format.parquet.blocks import BlockWriter
from featcache.format.parquet.footer import trailer
from featcache.format.tensor import DTYPES, line_bytes
from featcache.readers.batches.best_fit import bins_of
from featcache.readers.permutation import key_of, permute

ROOT = Path(__file__).parents[3]
needs_compiled = pytest.mark.skipif(kernel.compiled is None, reason="the C extension is not in use")
WAYS = {"map": (True, False, False), "ring": (True, True, True), "no ring": (True, True, False)}
WAYS |= {"pread": (False, False, False), "direct": (True, 2, True), "direct, no ring": (True, 2, False)}
"""Whether files are mappable, how cold they are, and whether io_uring is allowed."""


@pytest.fixture(params=[pytest.param("compiled", marks=needs_compiled), "numpy"])
def module(request):
    return kernel.compiled if request.param == "compiled" else numpy_kernel


def copier(module, sources, ranges, bounds=None, way="map", fill=b"\0", width=0, dtype=0, threads=2):
    """Sources are paths or arrays, and `ranges` has a row for each: its source, offset and size."""
    mappable, cold, ring = WAYS[way]
    held = [module.File(str(s), s.stat().st_size, mappable) if isinstance(s, Path) else s for s in sources]
    columns = np.array(ranges, np.int64).reshape(-1, 3).T.copy()
    bounds = np.arange(len(ranges) + 1) if bounds is None else np.array(bounds, np.int64)
    return module.Copier(tuple(held), *columns, bounds, fill, cold, ring, False, width, dtype, threads)


def noise(rng, path, size):
    """It has no zero, as the end of a Parquet file has none."""
    data = rng.integers(1, 127, size, np.uint8)
    data.tofile(path)
    return data


@pytest.mark.parametrize("seed", range(18))
def test_random_ranges_arrive_padded_and_decoded_as_slicing_gives_them(module, tmp_path, seed):
    rng, way = np.random.default_rng(seed), list(WAYS)[seed % len(WAYS)]
    width, dtype = int(rng.choice([0, 0, 1, 32, 45])), int(rng.integers(3))
    fill = rng.bytes(DTYPES[DECODED_DTYPES[dtype]].itemsize if width else rng.choice([1, 2, 4, 8]))
    unit = line_bytes(width) if width else len(fill)
    data = [noise(rng, tmp_path / str(at), size) for at, size in enumerate([1_500_000, 5000, 64])]
    sources = [tmp_path / str(at) if rng.random() < 0.7 else one for at, one in enumerate(data)]
    ranges = []
    for source in rng.integers(3, size=300).tolist():
        size = min(int(rng.choice([0, 60, 3000, 1_400_000], p=[0.1, 0.5, 0.39, 0.01])), len(data[source]))
        size, start = size // unit * unit, int(rng.integers(len(data[source]) - size + 1))
        half = size // unit // 2 * unit
        ranges += [(source, start, half), (source, start + half, size - half)]
    stored = [data[source][start : start + size] for source, start, size in ranges]
    kind = DTYPES[DECODED_DTYPES[dtype]]
    parts = [
        (decode(one, np.array([width]), np.array([len(one) // unit * width]), kind) if width else one).tobytes()
        for one in stored
    ]
    bounds = np.sort(rng.integers(len(ranges) + 1, size=200))
    made = copier(module, sources, ranges, bounds, way, fill, width, dtype, threads=seed // 6)
    started = []
    for first, last in [(0, 0), (0, 199), *np.sort(rng.integers(60, 80, size=(4, 2))).tolist()]:
        values = [b"".join(parts[bounds[at] : bounds[at + 1]]) for at in range(first, last)]
        slot = (max(map(len, values), default=0) + 8) * int(last - first < 30 and rng.integers(2))
        expected = b"".join(value + fill * (max(0, slot - len(value)) // len(fill)) for value in values)
        expected += fill * int(rng.choice([0, 5]))
        out = np.full(len(expected), 255, np.uint8)
        started.append((made.start(out, first, last, slot), out, expected))
    for job, out, expected in reversed(started):
        assert job.wait() is None
        assert out.tobytes() == expected
    out = np.empty(16 * len(ranges), np.uint8)
    assert made.hash(out).wait() is None
    assert out.tobytes() == b"".join(map(xxhash.xxh3_128_digest, stored))


def test_hashes_are_those_of_the_xxhash_library_at_every_length(module):
    data = np.random.default_rng(0).integers(256, size=70_000, dtype=np.uint8)
    ranges = [(0, size % 61, size) for size in [*range(2200), 4095, 4096, 4097, 65_536]]
    out = bytearray(16 * len(ranges))
    assert copier(module, [data], ranges).hash(out).wait() is None
    assert out == b"".join(xxhash.xxh3_128_digest(data[start : start + size]) for _, start, size in ranges)


@pytest.mark.parametrize(
    "wrong", [(1, 0, 1), (-1, 0, 1), (0, -1, 1), (0, 0, -1), (0, 8, 3), (0, 0, 11), (0, 2**63 - 1, 2**63 - 1)]
)
def test_a_range_outside_its_source_is_refused(module, tmp_path, wrong):
    data = noise(np.random.default_rng(0), tmp_path / "f", 10)
    for source in data, tmp_path / "f":
        with pytest.raises(ValueError, match="outside its source"):
            copier(module, [source], [(0, 0, 10), wrong])


@pytest.mark.parametrize(("size", "slot"), [(9, 0), (11, 6), (100, 5), (100, 2**62)])
def test_values_that_do_not_fit_the_output_are_refused(module, size, slot):
    with pytest.raises(ValueError, match="do not fit"):
        copier(module, [np.ones(10, np.uint8)], [(0, 0, 4), (0, 4, 6)]).start(bytearray(size), 0, 2, slot)


@needs_compiled
def test_the_compiled_kernel_trusts_no_argument():
    data, ranges = np.ones(100, np.uint8), [(0, 0, 4), (0, 4, 6)]
    for options in [{"bounds": one} for one in ([], [0, 3], [-1, 1], [2, 1])] + [
        *({"fill": b""}, {"fill": bytes(9)}, {"width": -1}, {"width": 32}, {"dtype": 3}, {"width": 2**31 - 1})
    ]:
        with pytest.raises(ValueError):
            copier(kernel.compiled, [data], ranges, **options)
    made = copier(kernel.compiled, [data], ranges)
    for arguments in (-1, 1, 0), (0, 3, 0), (2, 1, 0), (0, 1, -1):
        with pytest.raises(ValueError, match="no such values"):
            made.start(bytearray(100), *arguments)
    with pytest.raises(ValueError, match="do not fit"):
        made.hash(bytearray(31))
    with pytest.raises(BufferError):
        made.start(bytes(10), 0, 2, 0)


@pytest.mark.parametrize("way", ["map", "no ring", "pread"])
def test_a_few_rows_are_read_from_several_files_in_one_call(module, tmp_path, way):
    rng = np.random.default_rng(0)
    mappable, cold, _ = WAYS[way]
    contents = [noise(rng, tmp_path / name, 9000) for name in "ab"]
    files = [module.File(str(tmp_path / name), 9000, mappable) for name in "ab"]
    which, offsets = rng.integers(2, size=128).tolist(), rng.integers(8901, size=128).tolist()
    out = np.zeros((128, 100), np.uint8)
    assert module.read_rows(out, [files[at] for at in which], offsets, 100, cold, False, 0, 0) == 0
    assert (out == [contents[at][offset:][:100] for at, offset in zip(which, offsets, strict=True)]).all()
    for wrong in [8901], [-1]:
        with pytest.raises(ValueError, match="outside its source"):
            module.read_rows(out[:2], files, [0, *wrong], 100, cold, False, 0, 0)
    with pytest.raises(ValueError, match="do not fit"):
        module.read_rows(out[:1], files, [0, 0], 100, cold, False, 0, 0)


@pytest.mark.parametrize("wrong", [False, True])
def test_reads_are_checked_across_pages_of_checksums(module, tmp_path, wrong):
    """The compiled kernel keeps the checksums of 16 MiB together."""
    edge = 16 << 20
    data = np.random.default_rng(0).bytes(edge + 10_000)
    blocks = BlockWriter()
    blocks.add(data)
    content = bytearray(data + blocks.table("0000002a") + trailer(b""))
    content[edge + 9_000] ^= wrong
    (tmp_path / "f").write_bytes(content)
    file = module.File(str(tmp_path / "f"), len(content), False)
    file.cover(len(data), 42 << 24)
    out = bytearray(20_000)
    assert module.read_rows(out, [file], [edge - 10_000], 20_000, 1, True, 0, 0) == (DAMAGED if wrong else 0)
    assert wrong or out == data[-20_000:]


@pytest.mark.parametrize("way", WAYS)
def test_a_wrong_block_fails_exactly_the_ranges_that_touch_it(module, tmp_path, way):
    data, blocks, (mappable, cold, ring) = np.random.default_rng(0).bytes(2_000_100), BlockWriter(), WAYS[way]
    blocks.add(data)
    content = bytearray(data + blocks.table("0000002a") + trailer(b""))
    content[10 * 4096 + 7] ^= 1
    content[len(data) + 20 * 4] ^= 1
    (tmp_path / "f").write_bytes(content)
    file = module.File(str(tmp_path / "f"), len(content), mappable)
    file.cover(len(data), 42 << 24)

    def read(start, stop):
        numbers, out = (
            [np.array(one) for one in ([0], [start], [stop - start], [0, 1])],
            bytearray(stop - start),
        )
        failure = module.Copier((file,), *numbers, b"0", cold, ring, True, 0, 0, 1).start(out, 0, 1, 0).wait()
        alone = bytearray(len(out))
        error = module.read_rows(alone, [file], [start], len(out), cold, True, 0, 0)
        assert error == (failure[1] if failure else 0)
        return failure or out == alone == data[start:stop]

    for start, stop in [(0, 40_960), (45_056, 81_920), (86_016, len(data)), (len(data) - 1, len(data))]:
        assert read(start, stop) is True
    for start, stop in [(40_959, 40_961), (45_055, 45_057), (81_920, 81_921), (0, len(data))]:
        assert read(start, stop) == (0, DAMAGED)
    with pytest.raises(ValueError, match="outside its source"):
        read(len(data) - 1, len(data) + 1)
    with pytest.raises(ValueError, match="outside the file"):
        file.cover(len(content) - 8, 0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("left", [0, 4096, 500_000, 999_990, 999_999])
def test_a_file_cut_short_under_a_reader_is_reported(module, tmp_path, way, left):
    """The last cut spares the ranges, so that every read is whole, as one that a cut overtakes can be."""
    data = noise(np.random.default_rng(0), tmp_path / "f", 1_000_000)
    made = copier(module, [data, tmp_path / "f"], [(0, 0, 10), (1, 1000, 998_995)], way=way)
    out = bytearray(999_005)
    assert made.start(out, 0, 2, 0).wait() is None
    os.truncate(tmp_path / "f", left)
    assert made.start(out, 0, 2, 0).wait() == (1, CUT_SHORT)
    assert made.hash(bytearray(32)).wait() == (1, CUT_SHORT)


@pytest.mark.parametrize("way", WAYS)
def test_a_file_cut_at_any_moment_gives_its_bytes_or_a_failure(module, tmp_path, way):
    rng = np.random.default_rng(0)
    data = noise(rng, tmp_path / "f", 2_000_000)
    for _ in range(50):
        (tmp_path / "f").unlink()
        data.tofile(tmp_path / "f")
        made, out = copier(module, [tmp_path / "f"], [(0, 0, len(data))], way=way), np.empty_like(data)
        cutter = threading.Timer(
            rng.random() / 1000, os.truncate, [tmp_path / "f", int(rng.integers(len(data)))]
        )
        cutter.start()
        while (failure := made.start(out, 0, 1, 0).wait()) is None:
            assert (out == data).all()
        cutter.join()
        assert failure == (0, CUT_SHORT)


@pytest.mark.parametrize("way", WAYS)
def test_a_file_that_cannot_be_read_says_why(module, tmp_path, way):
    noise(np.random.default_rng(0), tmp_path / "f", 100)
    made = copier(module, [tmp_path / "f"], [(0, 0, 10)], way=way)
    (tmp_path / "f").unlink()
    assert made.start(bytearray(10), 0, 1, 0).wait() == (0, errno.ENOENT)
    (tmp_path / "f").mkdir()
    assert made.start(bytearray(10), 0, 1, 0).wait() == (0, errno.EISDIR)


@pytest.mark.skipif(sys.platform != "linux", reason="It counts descriptors in /proc.")
@pytest.mark.parametrize("way", WAYS)
def test_more_files_than_descriptors_are_read_and_none_stays_open(module, tmp_path, way):
    def opened():
        return [one for one in Path("/proc/self/fd").iterdir() if str(tmp_path) in os.path.realpath(one)]

    paths = [tmp_path / str(at) for at in range(400)]
    expected = b"".join(noise(np.random.default_rng(at), path, 8).tobytes() for at, path in enumerate(paths))
    made, limits = (
        copier(module, paths, [(at, 0, 8) for at in range(400)], way=way),
        resource.getrlimit(resource.RLIMIT_NOFILE),
    )
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * len(os.listdir("/proc/self/fd")) + 100, limits[1]))
    try:
        out = bytearray(3200)
        assert made.start(out, 0, 400, 0).wait() is None
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert out == expected
    del made
    assert opened() == []


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("way", WAYS)
def test_jobs_begun_before_a_fork_end_on_both_sides_and_dropped_ones_do_no_harm(module, tmp_path, way):
    data = noise(np.random.default_rng(0), tmp_path / "f", 4_000_000)
    made = copier(module, [tmp_path / "f"], [(0, 0, len(data))], way=way)
    started = [(made.start(out := np.zeros_like(data), 0, 1, 0), out) for _ in range(8)]
    child, right = os.fork(), False
    try:
        del started[::2]
        started.append((made.start(out := np.zeros_like(data), 0, 1, 0), out))
        right = all(job.wait() is None and (out == data).all() for job, out in started)
    finally:
        if not child:
            os._exit(0 if right else 1)
    assert right and os.waitpid(child, 0)[1] == 0


FOREIGN_FAULT = """
import faulthandler, mmap, os, signal, sys, numpy as np
from featcache.format.memory.kernel import compiled
file, numbers = compiled.File(sys.argv[1], 8192, True), [np.array(one) for one in ([0], [4096], [10], [0, 1])]
def read():
    return compiled.Copier((file,), *numbers, b"0", False, False, False, 0, 0, 1).start(bytearray(10), 0, 1, 0).wait()
read()
faulthandler.enable()
own = mmap.mmap(os.open(sys.argv[1], os.O_RDWR), 0)
os.truncate(sys.argv[1], 0)
print(read(), flush=True)
exec(sys.argv[2])
own[5000]
"""


@needs_compiled
@pytest.mark.parametrize(
    ("then", "reports"),
    [
        ("pass", 1),
        ("faulthandler.disable()", 0),
        ("os.kill(os.getpid(), signal.SIGBUS); os._exit(0)", 1),
        ("signal.signal(signal.SIGBUS, lambda *_: None); read()", 0),
        ("signal.signal(signal.SIGBUS, signal.SIG_IGN); read()", 0),
    ],
)
def test_the_guard_outlasts_other_handlers_and_a_foreign_fault_ends_the_process(tmp_path, then, reports):
    noise(np.random.default_rng(0), tmp_path / "f", 8192)
    command = [sys.executable, "-c", FOREIGN_FAULT, tmp_path / "f", then]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.returncode) == ("(0, -1)\n", -signal.SIGBUS)
    assert done.stderr.count("Fatal Python error: Bus error") == reports


KILLED_FOR_A_RING = """
import ctypes, struct, sys
IO_URING_SETUP, KILL, ALLOW = 425, 0x80000000, 0x7FFF0000
LOAD_CALL, JUMP_IF_EQUAL, RETURN, NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER = 0x20, 0x15, 6, 38, 22, 2
steps = [(LOAD_CALL, 0, 0, 0), (JUMP_IF_EQUAL, 0, 1, IO_URING_SETUP), (RETURN, 0, 0, KILL), (RETURN, 0, 0, ALLOW)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl = ctypes.CDLL(None).prctl
assert not prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0)
assert not prctl(SET_SECCOMP, FILTER, struct.pack("HP", len(steps), ctypes.addressof(program)), 0, 0)
import featcache as fc
from featcache.format.memory.kernel import kernel_in_use
print(len(list(fc.open(sys.argv[1]).plan().batches(batch_size=32, shuffle="full"))), kernel_in_use())
"""


@needs_compiled
@pytest.mark.skipif(sys.platform != "linux", reason="It needs seccomp.")
def test_pread_never_asks_for_a_ring(tmp_path):
    cache = fc.Cache(tmp_path, key="id", columns={"id": int, "x": fc.Tensor("float32", [256])})
    cache.build({"id": range(512)}, lambda items: {"x": np.ones((len(items), 256), "f4")})
    command = [sys.executable, "-c", KILLED_FOR_A_RING, tmp_path]
    said = subprocess.check_output(command, env=os.environ | {"FEATCACHE_IO": "pread"}, text=True)
    assert said.startswith("16 compiled") and "no io_uring" in said


@pytest.mark.parametrize(
    ("choice", "said"),
    [("numpy", "NumPy (FEATCACHE_KERNEL=numpy)"), ("c", "Set it to auto, compiled or numpy")],
)
def test_a_variable_chooses_the_kernel(choice, said):
    code = "from featcache.format.memory.kernel import kernel_in_use; print(kernel_in_use())"
    env = os.environ | {"FEATCACHE_KERNEL": choice}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert said in done.stdout + done.stderr


SANITIZED = """
import importlib.util, sys, pytest
spec = importlib.util.spec_from_file_location("featcache.format.memory._kernel", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
from featcache.format.memory import kernel
assert kernel.compiled.__file__ == sys.argv[1]
sys.exit(pytest.main(sys.argv[2:]))
"""


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="It preloads gcc's sanitizer.")
def test_the_sanitizers_find_nothing_on_sound_damaged_and_truncated_files(tmp_path):
    """FEATCACHE_PORTABLE leaves out the AVX2 loops, so that those for other processors are tested too."""
    flags = "-std=gnu11 -O1 -g -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"
    library, include = tmp_path / "_kernel.so", sysconfig.get_paths()["include"]
    command = ["gcc", *flags.split(), "-DFEATCACHE_PORTABLE", "-shared", "-fPIC", f"-I{include}", "-o", library]
    subprocess.run([*command, *ROOT.glob("kernel/*.c")], check=True)
    # The C++ library must be there at the start, or the sanitizer cannot follow Arrow's exceptions.
    found = [
        subprocess.check_output(["gcc", f"-print-file-name=lib{one}.so"], text=True)
        for one in ("asan", "stdc++")
    ]
    env = {
        "LD_PRELOAD": " ".join(map(str.strip, found)),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
    }
    env |= {"ARROW_DEFAULT_MEMORY_POOL": "system", "FEATCACHE_KERNEL": "compiled"}
    tests = [
        __file__,
        Path(__file__).with_name("test_int8.py"),
        *(ROOT / f"tests/readers/tensors/test_{name}.py" for name in ("damaged_streams", "many_groups")),
    ]
    options = [
        "-qx",
        "-s",
        "-m",
        "not full",
        "-k",
        "not numpy and not guard and not asks_for",
        f"--basetemp={tmp_path / 'inner'}",
    ]
    done = subprocess.run(
        [sys.executable, "-c", SANITIZED, library, *tests, *options],
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="It needs gcc's sanitizer.")
def test_the_thread_sanitizer_finds_no_race(tmp_path):
    data, blocks = np.random.default_rng(0).bytes(2_000_000), BlockWriter()
    blocks.add(data)
    (tmp_path / "f").write_bytes(content := data + blocks.table("0" * 32) + trailer(b""))
    sources = [path for path in ROOT.glob("kernel/*.c") if '"module.h"' not in path.read_text()]
    flags = ["-std=gnu11", "-O1", "-g", "-pthread", "-fsanitize=thread", f"-I{ROOT / 'kernel'}"]
    program = tmp_path / "racing_jobs"
    subprocess.run(
        ["gcc", *flags, "-o", program, Path(__file__).with_name("racing_jobs.c"), *sources], check=True
    )
    # The sanitizer cannot place its own memory where the addresses are as random as newer systems make them.
    command = ["setarch", "-R", program, tmp_path / "f", str(len(content)), str(len(data))]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("0 wrong\n", 0), done.stderr[:6000]


@needs_compiled
@pytest.mark.parametrize("count", [0, 1, 2, 3, 16, 1000])
def test_intervals_are_those_of_searchsorted(count):
    rng = np.random.default_rng(count)
    bounds, values = np.sort(rng.integers(-50, 500, count)), np.array([*range(-60, 511), -(2**63), 2**63 - 1])
    assert (kernel.intervals_of(bounds, values) == np.searchsorted(bounds, values, "right") - 1).all()


@needs_compiled
@pytest.mark.parametrize("size", [1, 2, 3, 5, 17, 1000, 65_537, 10**9 + 7, 2**62])
def test_both_kernels_shuffle_alike(monkeypatch, size):
    index, key = np.random.default_rng(0).integers(size, size=1001), key_of(size % 1000, 7)
    found = permute(index, size, key)
    with pytest.raises(ValueError, match="out of range"):
        kernel.compiled.permute(np.empty(1, np.int64), np.array([size]), size, int(size**0.5), 0)
    monkeypatch.setattr(kernel, "compiled", None)
    assert (found == permute(index, size, key)).all()


@needs_compiled
@pytest.mark.parametrize("longest", [1, 3, 40, 750, 70_000, 2**40, 2**56])
def test_both_kernels_pack_bins_alike(monkeypatch, longest):
    rng, cases = np.random.default_rng(longest), []
    for count in [*rng.integers(1, 200, 300), *[3000, 40_000] * (longest < 2**56)]:
        shortest = rng.choice([1, -(-longest * 2 // 3)])
        lengths = rng.integers(shortest, longest + 1, count).astype(np.min_scalar_type(longest))
        room, most = int(rng.integers(longest, longest * rng.choice([2, 5, 16]))), rng.choice([1, 3, 10, 10**6])
        cases.append((lengths, room, int(most), int(rng.choice([0, 1, 4, 20, 256]))))
    found = [bins_of(*case) for case in cases]
    monkeypatch.setattr(kernel, "compiled", None)
    for case, bins in zip(cases, found, strict=True):
        np.testing.assert_array_equal(bins, bins_of(*case), strict=True)


@needs_compiled
def test_bins_are_not_packed_from_arguments_that_could_overrun_or_never_end():
    lengths = np.array([1, 5, 3], np.uint8)
    sound = {"out": bytearray(3), "lengths": lengths, "count": 3, "room": 6, "most": 2, "window": 0, "spare": 0}
    wrong = {"out": [bytearray(2), bytearray(9), lengths], "lengths": [bytes(3), b"\1"], "count": [0, -3, 4]}
    wrong |= {"room": [4, 0, 2**61], "most": [0], "window": [-1], "spare": [-1, 1]}
    for name, values in wrong.items():
        for value in values:
            with pytest.raises(ValueError, match="out of range"):
                kernel.compiled.pack_bins(*(sound | {name: value}).values())
    kernel.compiled.pack_bins(*sound.values())
    assert list(sound["out"]) == [0, 0, 1]


@needs_compiled
def test_both_kernels_decode_sound_and_damaged_footers_alike(monkeypatch):
    sink, rng, decode_thrift = pa.BufferOutputStream(), np.random.default_rng(0), kernel.compiled.decode_thrift
    pq.write_table(pa.table({"a": [-1, 2**40], "b": [["x"], None], "c": [0.5, 1]}), sink, store_schema=False)
    data = sink.getvalue().to_pybytes()
    sound = data[-8 - int.from_bytes(data[-8:-4], "little") : -8]
    footers = [sound[:cut] for cut in range(len(sound))] + [b"\x1c" * 10_000, b"\x19\xf1" + b"\xff" * 8 + b"\1"]
    for at in rng.integers(len(sound), size=1000).tolist():
        footers.append(sound[:at] + rng.bytes(rng.integers(1, 4)) + sound[at + 1 :])
    monkeypatch.setattr(kernel, "compiled", None)
    assert decode_thrift(sound) == thrift.decode(sound)
    decoded = [(footer, found) for footer in footers if (found := decode_thrift(footer)) is not None]
    assert 100 < len(decoded) < 1000
    assert all(found == thrift.decode(footer) for footer, found in decoded)
