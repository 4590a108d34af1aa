"""Marks of the code that makes items, and of the settings that it reads."""

import os
import types

import pytest

from featcache.writers.sources.code_marks import code_marks

config = types.ModuleType("a_users_config")
config.scale = config.unused = 1


class Transform:
    offset = 0

    def __call__(self, value):
        return value * config.scale + self.offset + int(os.environ.get("SHIFT", "0"))


@pytest.mark.parametrize(
    ("change", "noticed"),
    [
        (lambda patch: patch.setattr(config, "scale", 2), True),
        (lambda patch: patch.setattr(Transform, "offset", 1), True),
        (lambda patch: patch.setenv("SHIFT", "1"), True),
        (lambda patch: patch.setattr(config, "unused", 2), False),
        (lambda patch: patch.setenv("UNUSED", "1"), False),
    ],
)
def test_a_setting_changes_the_marks_if_the_code_reads_it(monkeypatch, change, noticed):
    before = code_marks([Transform()])
    change(monkeypatch)
    assert (code_marks([Transform()]) != before) == noticed
