"""Looking at a cache that another process is changing."""

import pytest
from support import encode, todo, write

import featcache as fc
from featcache.format.manifests import state


@pytest.mark.parametrize(
    "look",
    [lambda cache: cache.status().done, lambda cache: len(fc.open(cache.path, partial=True))],
    ids=["status", "open"],
)
def test_a_key_list_that_gc_takes_meanwhile_is_no_damage(cache, monkeypatch, look):
    cache.expect(todo(5))
    write(cache, [0, 1])
    state_at = state.state_at

    def then_overtaken(*arguments, **options):
        found = state_at(*arguments, **options)
        monkeypatch.setattr(state, "state_at", state_at)
        cache.expect(todo(9))
        cache.gc(dry_run=False, retention_days=0)
        return found

    monkeypatch.setattr(state, "state_at", then_overtaken)
    assert look(cache) == 2


def test_opening_an_unfinished_stream_names_its_shards(tmp_path):
    def read(shard):
        return ({"n": n} for n in range(200))

    def interrupted(items):
        if any(item["n"] == 100 for item in items):
            raise KeyboardInterrupt
        return {"y": [1.0] * len(items)}

    with pytest.raises(KeyboardInterrupt):
        fc.cached(
            fc.Shards(["a"], read), interrupted, tmp_path / "c", identity="v1", collate_fn=list, batch_size=4
        )
    with pytest.raises(fc.IncompleteError, match=r"unfinished in 1 shard \('a'\)"):
        fc.open(tmp_path / "c")


def test_printing_a_status_spells_out_control_characters(cache):
    def skipping(items):
        if items[0]["id"] == 1:
            raise fc.Skip("\x1b[2J")
        return encode(items)

    cache.build(todo(2), skipping, batch_size=1)
    assert r"\x1b[2J" in str(cache.status()) and "\x1b" not in str(cache.status())
