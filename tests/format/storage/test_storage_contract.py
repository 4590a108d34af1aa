"""What every store promises, tried on a local folder and on object stores."""

import multiprocessing
import pickle
import random
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from object_servers import BUCKET, SERVERS, on_both_servers, options_for, signed_put

from featcache.format.storage.locations import open_store

NOISE = random.Random(0).randbytes(9_000_000)
RACERS = 8


@pytest.fixture(
    params=["local", *SERVERS, "moto with disk cache", pytest.param("azurite", marks=pytest.mark.full)]
)
def store(request, tmp_path, no_cloud_settings):
    if request.param == "local":
        return open_store(tmp_path / "folder")
    if request.param == "azurite":
        return open_store(f"az://{BUCKET}/{secrets.token_hex(4)}/folder", request.getfixturevalue("azurite"))
    server, _, cached = request.param.partition(" with ")
    disk = {"disk_cache": tmp_path, "disk_cache_size": "8MiB"} if cached else {}
    url = f"s3://{BUCKET}/{secrets.token_hex(4)}/folder"
    return open_store(url, options_for(request.getfixturevalue(server)) | disk)


def race(job):
    """The results of `job(racer)` in threads that start together."""
    start = threading.Barrier(RACERS)
    with ThreadPoolExecutor(RACERS) as threads:
        return list(threads.map(lambda racer: (start.wait(), job(racer))[1], range(RACERS)))


@on_both_servers
def test_the_servers_conditional_put_is_atomic_so_races_on_it_can_be_trusted(remote):
    for attempt in range(5):
        path = f"{remote.url.removeprefix('s3:/')}/{attempt}"
        statuses = race(
            lambda _, path=path: signed_put(
                remote.direct["endpoint"], path, b"x" * 9999, {"If-None-Match": "*"}
            )
        )
        # SeaweedFS answers 500 to a loser that waits too long for its lock.
        assert statuses.count(200) == 1 and set(statuses) <= {200, 409, 412, 500}


def test_a_file_is_created_once_and_keeps_its_first_content(store):
    assert store.create("a/b.json", b"first")
    assert not store.create("a/b.json", b"second")
    assert store.publish("a/b.json", b"first")
    assert not store.publish("a/b.json", b"second")
    assert store.read("a/b.json") == b"first"


def test_one_of_many_racing_publishers_wins(store):
    for path in ("1.json", "2.json", "3.json"):
        won = race(lambda racer, path=path: store.publish(path, b"%d" % racer))
        assert won.count(True) == 1
        assert store.read(path) == b"%d" % won.index(True)


def test_the_check_of_publishing_leaves_nothing(store):
    store.check_publishing()
    assert store.names("") == []


def test_put_replaces_and_delete_may_be_repeated(store):
    store.put("work/beat", b"1")
    store.put("work/beat", b"")
    assert store.read("work/beat") == b""
    store.delete("work/beat")
    store.delete("work/beat")
    assert store.entries("work") == []


def test_an_absent_file_is_not_found_and_an_absent_folder_is_empty(store):
    for attempt in (store.read, store.stat, lambda path: store.read_range(path, 0, 1)):
        with pytest.raises(FileNotFoundError, match="data/none.parquet"):
            attempt("data/none.parquet")
    assert store.names("data") == store.entries("data") == store.names("") == []


def test_listings_stay_inside_their_folder(store):
    for path in ("data/a", "data/deep/er/b", "data2/c", "top"):
        store.create(path, path.encode())
    store.at(store.url + "2").create("beside", b"")
    assert sorted(store.names("")) == ["data", "data2", "top"]
    assert sorted(store.names("data")) == ["a", "deep"]
    entries = sorted(store.entries("data"), key=lambda entry: entry.path)
    assert [(entry.path, entry.size) for entry in entries] == [("data/a", 6), ("data/deep/er/b", 14)]
    assert store.stat("data/a").size == 6
    assert abs(store.stat("data/a").modified - entries[0].modified) <= 1
    assert abs(entries[0].modified - time.time()) < 600
    store.clear("data")
    store.clear("data")
    assert store.entries("data") == []
    assert store.read("data2/c") == b"data2/c"


@pytest.mark.full
def test_a_listing_of_more_than_one_page_is_whole(store):
    names = {f"{number}.json" for number in range(1010)}
    assert all(store.each(lambda name: store.create(f"commits/{name}", b"", durable=False), names))
    assert sorted(store.names("commits")) == sorted(names)
    assert len(store.entries("commits")) == len(names)


def test_a_folders_name_stays_text(store):
    odd = store.at(f"{store.url}/it's 100%20 +кэш #1 [*]")
    odd.create("data/a", b"content")
    assert store.names("") == ["it's 100%20 +кэш #1 [*]"]
    assert [entry.path for entry in odd.entries("data")] == ["data/a"]
    assert store.read("it's 100%20 +кэш #1 [*]/data/a") == b"content"
    odd.delete("data/a")
    assert odd.entries("data") == []


def test_an_upload_shows_when_finished_and_any_ranges_of_it_can_be_read(store):
    upload, reused = store.upload("data/a.parquet"), bytearray(NOISE[:1000])
    upload.write([reused, b""])
    reused[:] = NOISE[1000:2000]
    upload.write([memoryview(reused), NOISE[2000:]])
    with pytest.raises(FileNotFoundError):
        store.stat("data/a.parquet")
    upload.finish()
    assert store.read("data/a.parquet") == NOISE

    chance = random.Random(1)
    wanted = [(1, [len(NOISE) - 2, 1]), (5, [0]), (len(NOISE) - 1, [1])]
    wanted += [(chance.randrange(8_000_000), chance.choices([0, 1, 999, 300_000], k=3)) for _ in range(30)]
    for some in (wanted, wanted[1:8], []):
        reads = [(offset, [memoryview(bytearray(size)) for size in sizes]) for offset, sizes in some]
        store.read_into("data/a.parquet", reads)
        for offset, parts in reads:
            assert (got := b"".join(parts)) == NOISE[offset : offset + len(got)]
    assert store.read_ranges("data/a.parquet", [(70, 5), (0, 99)]) == [NOISE[70:75], NOISE[:99]]


@pytest.mark.parametrize("offset", [5, 10, 5_000_000])
def test_a_read_past_the_end_says_so(store, offset):
    store.create("data/a.parquet", b"0123456789")
    with pytest.raises(EOFError):
        store.read_range("data/a.parquet", offset, 6)
    with pytest.raises(EOFError):
        store.read_ranges("data/a.parquet", [(offset, 6)])
    assert store.read_range("data/a.parquet", 4, 6) == b"456789"


def test_open_uploads_hold_no_descriptors_and_aborted_ones_leave_nothing(store):
    before = psutil.Process().num_fds()
    uploads = [store.upload(f"data/{number}.parquet") for number in range(200)]
    for upload in uploads:
        upload.write([b"rows"])
    assert psutil.Process().num_fds() < before + 20
    for upload in uploads * 2:
        upload.abort()
    assert store.entries("data") == []


def test_each_keeps_order_takes_items_as_needed_nests_and_passes_errors_on(store):
    nested = store.each(lambda n: sum(store.each(abs, range(n))), range(40))
    assert list(nested) == [sum(range(n)) for n in range(40)]
    items = iter(range(10_000))
    assert next(store.each(str, items)) == "0"
    assert next(items) < 100
    with pytest.raises(ZeroDivisionError):
        list(store.each(lambda n: 1 / n, [3, 2, 1, 0, 1]))


def _use_in_child(store, generations):
    assert store.read_range("data/a.parquet", 1, 3) == NOISE[1:4]
    assert list(store.each(store.read, ["data/a.parquet"] * 2)) == [NOISE[:99]] * 2
    assert not store.create("data/a.parquet", b"")
    if generations:
        _run("fork", store, generations - 1)


def _run(method, *arguments):
    child = multiprocessing.get_context(method).Process(target=_use_in_child, args=arguments)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def test_a_used_store_works_in_forked_children_and_grandchildren_and_when_pickled(store):
    store.create("data/a.parquet", NOISE[:99])
    _run("fork", store, 1)
    _use_in_child(store, 0)
    _use_in_child(pickle.loads(pickle.dumps(store)), 0)
