"""The disk cache."""

import json
import math
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from test.runtime import simt_programs as programs
from trilith._runtime import cache, cached_program, notice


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


def test_keys_follow_the_sources_that_matter_and_not_their_place(tmp_path, monkeypatch):
    package, linked = tmp_path / "package", tmp_path / "passes"
    for each in (package / "nsa", linked / "nsa", linked / "tile"):
        each.mkdir(parents=True)
    (package / "passes").symlink_to(linked)
    monkeypatch.setattr(cache, "_PACKAGE", package)

    def changes(action):
        before = [cache._identity.__wrapped__(back_end=each) for each in (False, True)]
        action()
        return [cache._identity.__wrapped__(back_end=each) != before[each] for each in (False, True)]

    assert changes(lambda: (linked / "tile/allocate.py").write_text("one")) == [True, True]
    assert changes(lambda: (linked / "tile/allocate.py").write_text("two")) == [True, True]
    assert changes(lambda: (linked / "nsa/decompose.py").write_text("one")) == [True, False]
    assert changes(lambda: (package / "nsa/api.py").write_text("one")) == [True, False]
    assert changes(lambda: monkeypatch.setattr(cache, "_PACKAGE", package.rename(tmp_path / "moved"))) == [False, False]
    monkeypatch.setattr(cache, "_versions", cache._versions.__wrapped__)
    monkeypatch.setattr(cache, "_version", (versions := {"llvmlite": "0.50.0"}).get)
    assert changes(lambda: versions.update(llvmlite="0.47.0")) == [True, True]


def test_evicts_the_least_recently_used_and_only_its_own(folder, monkeypatch):
    monkeypatch.setenv("TRILITH_CACHE_MEGABYTES", "1")
    others = [folder / "tuned/card.sm_80.json", folder / ("0" * 64), folder / "notes.entry"]
    others[0].parent.mkdir(parents=True)
    for each in others:
        each.write_bytes(bytes(10**6))
        os.utime(each, (0, 0))

    def is_kept(number):
        made = []
        cache.fetch((number,), lambda: made.append(1) or os.urandom(120_000).hex())
        for each in set(folder.iterdir()) - set(others):  # A file system's clock is coarse.
            os.utime(each, (0, each.stat().st_mtime - 1))
        return not made

    for number in range(1, 20):
        assert (is_kept(0), is_kept(number)) == (number > 1, False)
        assert sum(each.stat().st_size for each in folder.glob("?" * 64 + ".entry")) <= 10**6
    assert (is_kept(18), is_kept(1)) == (True, False)
    assert all(each.exists() for each in others)
    monkeypatch.setenv("TRILITH_CACHE_MEGABYTES", "1GB")
    with pytest.raises(ValueError, match="TRILITH_CACHE_MEGABYTES: found '1GB', expected a whole number"):
        is_kept(20)


@pytest.mark.parametrize(("quiet", "lines"), [("0", 1), ("1", 0)])
def test_a_long_compile_says_so_once(folder, monkeypatch, capsys, quiet, lines):
    monkeypatch.setenv("TRILITH_QUIET", quiet)
    monkeypatch.setattr(notice, "_ended", -math.inf)
    monkeypatch.setattr(notice, "_GAP_SECONDS", 600)
    monkeypatch.setattr(notice, "_PATIENCE_SECONDS", 600)
    cache.fetch(("short",), lambda: 0)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(notice, "_PATIENCE_SECONDS", 0)

    def outlast_the_timer():
        for timer in (each for each in threading.enumerate() if getattr(each, "function", None) is notice._say):
            timer.join()

    for step in range(3):
        cache.fetch((step,), outlast_the_timer)
    assert capsys.readouterr().err.count("trilith: compiling kernels") == lines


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
