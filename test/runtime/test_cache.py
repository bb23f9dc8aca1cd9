"""The disk cache."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from test.runtime import simt_programs as programs
from trilith._runtime import cache, cached_program


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRILITH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_computes_once_for_each_key(folder):
    assert cache.fetch(("a", "b"), lambda: (1, 2)) == [1, 2]
    assert cache.fetch(("a", "b"), lambda: "again") == [1, 2]
    assert cache.fetch(("ab",), lambda: "other") == "other"
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: b"",
        lambda data, other: data[:-1],
        lambda data, other: data[:40] + bytes([data[40] ^ 1]) + data[41:],
        lambda data, other: other,
    ],
    ids=["empty", "truncated", "flipped", "another entry"],
)
def test_rebuilds_a_damaged_entry(folder, damage):
    cache.fetch(("first",), lambda: "first value")
    [entry] = folder.iterdir()
    cache.fetch(("second",), lambda: "second value")
    [other] = set(folder.iterdir()) - {entry}
    entry.write_bytes(damage(entry.read_bytes(), other.read_bytes()))
    assert cache.fetch(("first",), lambda: "rebuilt") == "rebuilt"
    assert cache.fetch(("first",), lambda: "once more") == "rebuilt"


def test_goes_on_without_a_cache_that_it_cannot_write(folder):
    folder.write_text("a file, where the folder should be")
    with pytest.warns(UserWarning, match="set TRILITH_CACHE_DIR"):
        assert cache.fetch(("key",), lambda: 5) == 5


def test_lives_in_the_users_cache_folder(monkeypatch):
    monkeypatch.delenv("TRILITH_CACHE_DIR")
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache.cache_directory() == Path("/home/someone/.cache/trilith")
    monkeypatch.setenv("XDG_CACHE_HOME", "/scratch")
    assert cache.cache_directory() == Path("/scratch/trilith")


def test_a_changed_source_or_tool_changes_every_key(tmp_path, monkeypatch):
    package, linked = tmp_path / "package", tmp_path / "passes"
    package.mkdir()
    linked.mkdir()
    (package / "passes").symlink_to(linked)
    monkeypatch.setattr(cache, "_PACKAGE", package)
    identity = cache._compiler_identity.__wrapped__
    seen = []
    for text in ("one", "two"):
        (linked / "allocate.py").write_text(text)
        seen.append(identity())
    assert identity() == seen[-1]
    monkeypatch.setattr(cache, "_version", lambda tool: "another")
    assert len({*seen, identity()}) == 3


def test_a_key_and_a_target_name_one_program(folder):
    key = ("a key of this test alone", 1)
    first = cached_program(key, lambda: programs.add_twice("sm_80"), "sm_80")
    assert cached_program(key, lambda: pytest.fail("built again"), "sm_80") is first
    assert cached_program(key, lambda: programs.add_twice("sm_75"), "sm_75").target == "sm_75"


_CLIENT = """
import json, sys
from test.runtime import simt_programs
from trilith._runtime import cached_program
built = []
program = cached_program("key", lambda: built.append(1) or simt_programs.add_twice(), "sm_80")
assembly = program.kernels[0].assembly
heavy = sorted({name.partition(".")[0] for name in sys.modules} & {"torch_mlir", "llvmlite"})
print(json.dumps([len(built), heavy, assembly]))
"""


def start_client():
    path = os.pathsep.join(sys.path)
    return subprocess.Popen(
        [sys.executable, "-c", _CLIENT], env=os.environ | {"PYTHONPATH": path}, stdout=subprocess.PIPE
    )


def finish(client):
    output, _ = client.communicate()
    assert client.returncode == 0
    return json.loads(output)


@pytest.mark.slow
def test_processes_compile_at_once_and_a_later_one_loads_no_compiler(folder):
    racers = [finish(client) for client in [start_client() for _ in range(3)]]
    assembly = racers[0][2]
    assert [1, ["llvmlite", "torch_mlir"], assembly] in racers
    assert {racer[2] for racer in racers} == {assembly}
    assert finish(start_client()) == [0, [], assembly]
    assert len(list(folder.iterdir())) == 2
