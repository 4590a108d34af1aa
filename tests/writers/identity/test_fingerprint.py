import argparse
import copy
import dataclasses
import datetime
import enum
import functools
import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from featcache.format.errors import SchemaError
from featcache.format.manifests.header import libraries
from featcache.format.tensor import DTYPES
from featcache.writers.identity import weights
from featcache.writers.identity.as_json import differences, plain
from featcache.writers.identity.fingerprint import fingerprint


class Pooling(enum.Enum):
    MEAN = "mean"


@dataclasses.dataclass
class Config:
    layers: tuple = (3, 6)
    pooling: Pooling = Pooling.MEAN

    @functools.cached_property
    def depth(self):
        return len(self.layers)


def double(x):
    return 2 * x


def distinct(*values, **options):
    return len({fingerprint(value, **options) for value in values}) == len(values)


def same(*values):
    return len(set(map(fingerprint, values))) == 1


def looping():
    value = {}
    value["self"] = value
    return value


def test_plain_is_what_json_gives_back():
    value = {
        "scalars": (np.float32(0.5), np.int8(3), np.True_, np.str_("a"), ml_dtypes.bfloat16(1.5), 1.0, None),
        "dtypes": [torch.bfloat16, np.float16, np.dtype("int8"), ml_dtypes.bfloat16],
        "labels": {1: Path("a/b"), 0: datetime.date(2024, 1, 31)},
        "arrays": [np.eye(1), torch.ones(1, dtype=torch.bfloat16), {10, 9, "a"}],
    }
    assert repr(plain(value, "identity")) == repr(
        {
            "arrays": [[[1.0]], [1.0], [9, 10, "a"]],
            "dtypes": ["bfloat16", "float16", "int8", "bfloat16"],
            "labels": {"0": "2024-01-31", "1": "a/b"},
            "scalars": [0.5, 3, True, "a", 1.5, 1.0, None],
        }
    )


def test_every_spelling_of_a_configuration_is_the_same():
    settings = {"pooling": "mean", "layers": [3, 6]}
    used = Config()
    assert used.depth == 2
    linked = OmegaConf.create({"n": 6, "model": {"pooling": "mean", "layers": [3, "${n}"]}}).model
    spellings = [Config(), used, argparse.Namespace(**settings), linked, OmegaConf.create(settings)]
    assert all(plain(spelling, "identity") == settings for spelling in spellings)
    assert same(settings, *spellings)
    used.added = 1
    assert distinct(settings, used)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [0, float("nan")]}, r"identity\.a\[1\] is nan.* Give None"),
        ({"a b": torch.nn.ReLU()}, r"identity\['a b'\] is of type ReLU.*fc\.fingerprint"),
        ({"a": b"x"}, r"identity\.a is of type bytes"),
        ({1: 0, "1": 0}, "two keys"),
        ({(1, 2): 0}, r"the key \(1, 2\)"),
        ({"a": np.zeros(1_000_001, bool)}, r"identity\.a has over 1,000,000"),
        (OmegaConf.create({"rate": "???"}), "cannot be resolved.*rate"),
        (looping(), "holds itself"),
    ],
)
def test_what_json_cannot_hold_is_refused_by_field(value, message):
    with pytest.raises(SchemaError, match=message):
        plain(value, "identity")


def test_differences_name_each_field_with_both_values():
    stored = {"n": 1, "flag": 1, "model": {"layers": [3, 6], "gone": None}, "size": [1]}
    given = {"size": [1, 2], "model": {"layers": [3, 9], "new": "x"}, "flag": True, "n": 1.0}
    assert differences(stored, given) == [
        "flag: stored 1, given True",
        "model.gone: stored None, given nothing",
        "model.layers[1]: stored 6, given 9",
        "model.new: stored nothing, given 'x'",
        "size: stored [1], given [1, 2]",
    ]
    [phrase] = differences("a" * 500 + "old" + "z" * 500, "a" * 500 + "new" + "z" * 500)
    assert "old" in phrase and "new" in phrase and len(phrase) < 200


documents = st.recursive(
    st.sampled_from([None, True, False, 0, -0.0, 1, 1.0, 0.5, "1", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=3,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.lists(documents, min_size=8, max_size=8))
def test_identities_differ_just_when_their_fingerprints_do(values):
    for stored in json.loads(json.dumps(plain(values, "identity"))):
        for value in values:
            assert bool(differences(stored, value)) == distinct(stored, value)


def test_fingerprints_never_change(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"abc")
    os.utime(tmp_path / "a.txt", ns=(0, 1_700_000_000_123_456_000))
    layer = torch.nn.Linear(2, 1)
    layer.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
    assert fingerprint("é") == xxhash.xxh3_128_hexdigest("text:é".encode())
    assert fingerprint(np.array([[1, 2]], "int16")) == xxhash.xxh3_128_hexdigest(b"array int16 1,2:\1\0\2\0")
    assert {
        "config": fingerprint({"a": [None, True, -3, 0.1, float("inf"), b"x", {"p", "q"}], 7: Config()}),
        "module": fingerprint(layer),
        "source": fingerprint(double),
        "partial": fingerprint(functools.partial(double, x=1)),
        "file": fingerprint(tmp_path / "a.txt"),
        "folder": fingerprint(tmp_path),
        "content": fingerprint(tmp_path, content=True),
    } == {
        "config": "36499a82c7c8c6e2dd28991471ac2fac",
        "module": "b9b75d57d201ae2a98ee526f0a86e6d3",
        "source": "96aeab87708adfa9fbeb26925ef564ba",
        "partial": "120b05e9268e9efd2635f63df14905e1",
        "file": "33abca974870adbcbba6cdf7adcaedbb",
        "folder": "bc6205985c8d9f9de15982ae73942eea",
        "content": "3c63eec47d85e414cd3b500eca886114",
    }


def test_another_process_agrees_and_imports_no_torch():
    code = """if True:
        import sys
        from featcache.writers.identity.fingerprint import fingerprint
        from featcache.format.manifests.header import libraries
        print(fingerprint({"a": set("abcdefgh")}), "torch" in libraries(), "torch" in sys.modules)"""
    output = subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": "7"})
    assert output.decode().split() == [fingerprint({"a": set("hgfedcba")}), "False", "False"]
    assert libraries()["torch"] == torch.__version__


def test_like_values_are_told_apart():
    assert distinct(
        None, "None", True, 1, "1", b"1", [1], {1}, {1: 1}, {"1": 1}, [[1]], [], {}, 2**64, 2**64 + 1
    )
    assert distinct(["ab", "c"], ["a", "bc"], {"a": 1, "b": 2}, {"a": 2, "b": 1})
    assert distinct(np.zeros(4, "int32"), np.zeros(4, "float32"), np.zeros((2, 2), "int32"), -np.zeros(4, "f4"))


@pytest.mark.parametrize("name", [*DTYPES, "complex64"])
def test_arrays_and_tensors_count_by_value_whatever_their_layout(name, monkeypatch):
    array = np.arange(12).reshape(3, 4).astype(DTYPES.get(name, name))
    tensor = torch.arange(12).reshape(3, 4).to(getattr(torch, name))
    whole = fingerprint(array)
    monkeypatch.setattr(weights, "CHUNK_ELEMENTS", 5)
    assert fingerprint(array) == fingerprint(tensor) == fingerprint(np.asfortranarray(array)) == whole
    assert same(array.T, tensor.T)
    assert same(array[:1, 1], tensor[:1, 1])
    assert same(array[1, 1, ...], tensor[1, 1])
    assert same(array[:0], tensor[:0])


def test_unusual_arrays_count_by_value():
    assert same(np.arange(3, dtype=">i4"), np.arange(3, dtype="<i4"))
    assert same(np.array(["a"], "U9"), np.array(["a"], object))
    assert same(torch.tensor([1j]).conj(), torch.tensor([complex(0, -1)]))
    assert distinct(torch.eye(2).to_sparse(), torch.eye(2).flip(0).to_sparse(), (2 * torch.eye(2)).to_sparse())


@pytest.fixture
def model():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model.register_buffer("mean", torch.zeros(2), persistent=False)
    return model


def test_any_weight_or_buffer_changes_a_module(model):
    variants = [copy.deepcopy(model) for _ in range(3)]
    assert same(model, *variants)
    variants[0][0].weight.data[1, 1] += 1e-3
    variants[1][1].running_var[0] = 2
    variants[2].mean[0] = 1
    assert distinct(model, *variants, copy.deepcopy(model).bfloat16())


def test_wrappers_do_not_change_a_module(model, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    before = fingerprint(model)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        assert fingerprint(torch.compile(parallel, backend="eager")) == before
    finally:
        torch.distributed.destroy_process_group()
    model[0] = torch.compile(model[0], backend="eager")
    assert fingerprint(torch.nn.DataParallel(model)) == before


def test_source_counts_wherever_it_lies(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    code = "def f(x):\n    return x + {0}\n\nclass C:\n    n = {0}\n"
    found = []
    for name, number in [("first_copy", 1), ("second_copy", 1), ("edited_copy", 2)]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
        (tmp_path / name / "inner.py").write_text(code.format(number))
        importlib.invalidate_caches()
        module = importlib.import_module(f"{name}.inner")
        found.append([fingerprint(value) for value in (module.f, module.C, module, sys.modules[name])])
    assert found[0] == found[1]
    assert not set(found[0]) & set(found[2])
    assert same(double, functools.cache(double))
    assert distinct(double, functools.partial(double, 1), functools.partial(double, 2))


@pytest.mark.parametrize("content", [False, True])
def test_a_folder_may_move_but_not_change(tmp_path, content):
    folder = tmp_path / "data"
    (folder / "inner").mkdir(parents=True)
    (folder / "inner" / "a").write_text("one")
    (folder / "loop").symlink_to(".")
    copies = [shutil.copytree(folder, tmp_path / str(n), symlinks=True) for n in range(5)]
    (copies[0] / ".DS_Store").touch()
    assert fingerprint(copies[0], content=content) == fingerprint(folder, content=content)
    (copies[1] / "inner" / "a").write_text("three")
    (copies[2] / "inner").rename(copies[2] / "other")
    (copies[3] / "b").touch()
    (copies[4] / "inner" / "a").unlink()
    assert distinct(*copies, content=content)


def test_a_file_counts_by_time_or_by_content(tmp_path):
    def written(text, time):
        (tmp_path / "a").write_text(text)
        os.utime(tmp_path / "a", ns=(0, time))
        return fingerprint(tmp_path / "a"), fingerprint(tmp_path / "a", content=True)

    first, touched, edited = written("one", 10**9), written("one", 10**9 + 10**6), written("two", 10**9)
    assert first[0] != touched[0] and first[1] == touched[1]
    assert first[0] == edited[0] and first[1] != edited[1]
    assert distinct(tmp_path / "a", Path(shutil.copy2(tmp_path / "a", tmp_path / "b")))
    with pytest.raises(SchemaError, match=r"is text\. Give Path"):
        fingerprint(str(tmp_path / "a"), content=True)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [object()]}, r"value\.a\[0\] is of type object"),
        (len, "'len', which has no source file"),
        (lambda x: x, "lambda"),
        (Path("no-such-file"), "'no-such-file': No such file"),
        (Path(os.devnull), "neither a file nor a folder"),
        (torch.nn.ReLU(), "no weights"),
        (torch.nn.Linear(1, 1, device="meta"), r"value\.weight has no values"),
        (torch.nn.LazyLinear(1), "has no values"),
        (np.ma.masked_array([1]), "masked"),
        (looping(), "holds itself"),
    ],
)
def test_what_cannot_be_hashed_is_refused(value, message):
    with pytest.raises(SchemaError, match=message):
        fingerprint(value)
