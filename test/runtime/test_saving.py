"""`Program.save` and `trilith.load`."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import trilith
from test.runtime import simt_programs as programs
from test.runtime.stand_in_gpu import OnFirstGpu
from trilith._runtime import archive, current_target
from trilith.dialect.targets import TARGETS
from trilith.dspark import markov_logits
from trilith.kda import fused_recurrent_kda

# One file of each format version, each `head().save(path, targets=TARGETS)`. They are never written again.
KEPT = {
    version: Path(__file__).parent / f"saved/version-{version}.trilith" for version in range(1, archive.VERSION + 1)
}


def pattern(rows, columns, period):
    """Small integers, whose products and sums are exact in float16."""
    return (torch.arange(rows * columns) % period - period // 2).view(rows, columns).half()


EMBEDDING, PROJECTION = pattern(8, 16, 5), pattern(64, 16, 7).t()
LOGITS, IDS = pattern(3, 64, 11), torch.tensor([7, 0, 2])
EXPECTED = (LOGITS.float() + EMBEDDING[IDS].float() @ PROJECTION.float()).half()


def head(target="sm_80", device="cpu", dtype=torch.float16):
    weights = EMBEDDING.to(device, dtype), PROJECTION.to(device, dtype)

    def correct(logits, ids):
        return markov_logits(logits, ids, *weights)

    return trilith.compile(correct, LOGITS.to(device, dtype), IDS.to(device), target=target)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "program.trilith"


@pytest.fixture
def saved(path):
    trilith.compile(programs.add_twice("sm_80")).save(path)
    return path


def test_a_loaded_program_is_like_the_saved_one(path):
    program = head()
    program.save(path)
    loaded = trilith.load(str(path), target="sm_80")
    assert isinstance(loaded, trilith.Program) and repr(loaded) == repr(program)
    assert torch.equal(loaded(LOGITS, IDS), EXPECTED)
    assert torch.equal(loaded(LOGITS[:1], IDS[:1]), EXPECTED[:1])
    assert loaded.kernels == program.kernels
    assert loaded.launches(LOGITS, IDS) == program.launches(LOGITS, IDS)
    assert trilith.compile(loaded.ir("tile")).kernels[0].assembly == program.kernels[0].assembly
    assert [each.stride() for each in loaded._constants] == [EMBEDDING.stride(), PROJECTION.stride()]
    with pytest.raises(ValueError, match=r"logits: found shape \[3, 5\], expected \[any, 64\]"):
        loaded(LOGITS[:, :5], IDS)
    with pytest.raises(NotImplementedError, match="has no backward op"):
        loaded(LOGITS.clone().requires_grad_(), IDS).sum().backward()
    for clone in (copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        assert torch.equal(clone(LOGITS, IDS), EXPECTED)


def test_saving_again_gives_the_same_bytes_and_no_path_of_this_machine(path, tmp_path):
    head().save(path)
    loaded = trilith.load(path, target="sm_80")
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()
    assert '"trilith/lowering/dspark/markov.py"' in loaded.ir("simt")
    assert str(Path(trilith.__file__).parent) not in loaded.ir("simt") + loaded.ir("llvm")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("version", KEPT)
def test_a_kept_file_of_each_version_runs_on_the_emulator(version, target):
    with trilith.emulate(target) as run:
        program = trilith.load(KEPT[version])
        assert program.target == target and torch.equal(program(LOGITS, IDS), EXPECTED)
    assert any("mma" in name or "mfma" in name for name in run.instructions)


@pytest.mark.parametrize(("capability", "target"), [((9, 0), "sm_90a"), ((8, 9), "sm_80"), ((7, 5), "sm_75")])
@pytest.mark.parametrize("version", KEPT)
def test_a_kept_file_launches_the_best_code_that_the_gpu_can_run(machine, monkeypatch, version, capability, target):
    pretend_a_gpu(machine, monkeypatch, capability)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor.as_subclass(OnFirstGpu))
    program = machine.expect(trilith.load(KEPT[version]))
    result = program(LOGITS.as_subclass(OnFirstGpu), IDS.as_subclass(OnFirstGpu))
    [launch] = machine.seen
    assert (program.target, launch.kernel, result.shape) == (target, program.kernels[0].name, LOGITS.shape)
    assert {IDS.data_ptr(), result.data_ptr()} <= {getattr(each, "address", each) for each in launch.parameters}
    assert version > 1 or machine.variable("early_launches").value == 0  # It is older than the wait that allows one.


@pytest.mark.gpu
@pytest.mark.parametrize("version", KEPT)
def test_a_kept_file_of_each_version_runs_on_a_gpu(version):
    program = trilith.load(KEPT[version])
    assert program.target == current_target(torch.device("cuda"))
    for _ in ("first call", "warm call"):
        assert torch.equal(program(LOGITS.cuda(), IDS.cuda()).cpu(), EXPECTED)


@pytest.mark.gpu
def test_weights_on_a_gpu_are_saved(path):
    head(None, "cuda").save(path)
    assert torch.equal(trilith.load(path)(LOGITS.cuda(), IDS.cuda()).cpu(), EXPECTED)


_CLIENT = """
import sys
sys.modules.update(dict.fromkeys(["torch_mlir", "llvmlite", "iree"]))  # Importing any of them now fails.
import torch, trilith
program = trilith.load(sys.argv[1], target="sm_90a")
print(program(torch.zeros(1, 64).half(), torch.tensor([7]))[0].tolist(), program.kernels[0].assembly.count(".entry"))
"""


@pytest.mark.slow
def test_loading_and_running_need_no_compiler_and_no_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRILITH_CACHE_DIR", str(tmp_path / "cache"))
    printed = subprocess.check_output([sys.executable, "-c", _CLIENT, KEPT[archive.VERSION]], text=True)
    assert printed == f"{(EXPECTED - LOGITS)[0].tolist()} 1\n"
    assert not (tmp_path / "cache").exists()


@pytest.mark.slow
@pytest.mark.iree
def test_one_file_holds_several_targets_and_the_weights_once(path):
    head("sm_75").save(path, targets=TARGETS)
    for target in TARGETS:
        loaded = trilith.load(path, target=target)
        assert loaded.kernels == head(target).kernels
        assert torch.equal(loaded(LOGITS, IDS), EXPECTED)
    assert path.read_bytes().count(EMBEDDING.numpy().tobytes()) == 1
    assert torch.cuda.is_available() or trilith.load(path).target == "sm_75"


def test_tied_weights_are_held_once(path):
    with archive.writing(path) as writer:
        writer.index["kept"] = [writer.add_tensor("", each) for each in (LOGITS, LOGITS.detach(), LOGITS.clone())]
    with archive.reading(path) as reader:
        first, tied, equal = map(reader.tensor, reader.index["kept"])
    assert first is tied and first is not equal and path.read_bytes().count(LOGITS.numpy().tobytes()) == 2


@pytest.mark.slow
def test_a_kept_pool_is_updated_in_the_loaded_program_alone(path):
    pool, slots = torch.randn(2, 1, 16, 16), torch.tensor([1])

    def step(x, g, beta):
        return fused_recurrent_kda(x, x, x, g, beta, initial_state=pool, ssm_state_indices=slots)[0]

    inputs = torch.randn(1, 1, 1, 16).half() / 4, -torch.rand(1, 1, 1, 16), torch.rand(1, 1, 1)
    program = trilith.compile(step, *inputs, target="sm_80")
    program.save(path)
    loaded = trilith.load(path, target="sm_80")
    first, second = loaded(*inputs), loaded(*inputs)
    assert not torch.equal(first, second)
    assert torch.equal(first, program(*inputs)) and torch.equal(second, program(*inputs))


def test_every_truncation_is_refused_as_one(saved):
    data = saved.read_bytes()
    for size in (*range(70), len(data) // 2, len(data) - 1):
        saved.write_bytes(data[:size])
        with pytest.raises(ValueError, match=f"program.trilith: the file is truncated: found {size} bytes"):
            trilith.load(saved)


def test_every_changed_byte_is_refused(saved):
    data = saved.read_bytes()
    for place in (*range(70), *range(70, len(data), 97), len(data) - 1):
        saved.write_bytes(data[:place] + bytes([data[place] ^ 2]) + data[place + 1 :])
        reason = "not a trilith program" if place < 8 else "expected" if 44 <= place < 52 else "altered or damaged"
        with pytest.raises(ValueError, match=reason):
            trilith.load(saved)
    saved.write_bytes(data + b"\n")
    with pytest.raises(ValueError, match=f"was altered: found {len(data) + 1} bytes, expected {len(data)}"):
        trilith.load(saved)


def test_a_pickle_is_not_a_program(path):
    path.write_bytes(pickle.dumps(head()))
    with pytest.raises(ValueError, match=r"not a trilith program: found b'\\x80"):
        trilith.load(path)


def test_a_newer_version_is_refused(path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(archive, "VERSION", archive.VERSION + 1)
        head().save(path)
    with pytest.raises(ValueError, match=f"a newer trilith saved this file: found format version {len(KEPT) + 1}"):
        trilith.load(path)


def test_an_unknown_kind_of_program_is_refused(path):
    with archive.writing(path) as writer:
        writer.index["programs"] = {"sm_80": {"kind": "os.system"}}
    with pytest.raises(ValueError, match=r"a newer trilith saved this file: found a program of the kind 'os\.system'"):
        trilith.load(path, target="sm_80")


def pretend_a_gpu(machine, monkeypatch, capability):
    machine.properties.major, machine.properties.minor = capability
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)


def test_a_file_for_another_chip_is_refused(saved, machine, monkeypatch):
    refusal = "the file is for another chip: found code for sm_80"
    with pytest.raises(ValueError, match=f"{refusal}, expected gfx950"):
        trilith.load(saved, target="gfx950")
    with trilith.emulate("sm_75"), pytest.raises(ValueError, match=f"{refusal}, expected sm_75"):
        trilith.load(saved)
    pretend_a_gpu(machine, monkeypatch, (7, 5))
    with pytest.raises(ValueError, match=rf"{refusal}, but cuda:0 \(Stand-in\) runs sm_75\."):
        trilith.load(saved)
    x = torch.ones(1, 4).as_subclass(OnFirstGpu)
    with pytest.raises(ValueError, match=r"target: found sm_80, expected one that cuda:0 .* can run: sm_75"):
        trilith.load(saved, target="sm_80")(x, x)


def test_a_gpu_takes_older_code_and_follows_a_target_block(saved, machine, monkeypatch):
    pretend_a_gpu(machine, monkeypatch, (9, 0))
    assert trilith.load(saved).target == "sm_80"
    with trilith.target("sm_75"):
        assert trilith.load(KEPT[archive.VERSION]).target == "sm_75"


@pytest.mark.parametrize(
    ("save", "error", "message"),
    [
        (lambda path: head().save(path, targets="sm_80"), TypeError, "found the string 'sm_80', expected a list"),
        (lambda path: head().save(path, targets=[]), ValueError, "targets: found none"),
        (lambda path: head().save(path, targets=["sm_70"]), ValueError, "target: found 'sm_70'"),
        (lambda path: head(device="meta").save(path), ValueError, "found a tensor that has no values"),
        (lambda path: head(dtype=torch.bfloat16).save(path, targets=["sm_75"]), ValueError, "sm_75.*bf16|bf16.*sm_75"),
        (lambda path: head().save(path.parent), ValueError, "found a folder or a device"),
        (lambda path: head().save(path.parent / "absent/file"), FileNotFoundError, "absent/file"),
        (
            lambda path: trilith.compile(programs.add_twice()).save(path, targets=["sm_75"]),
            ValueError,
            "expected sm_80 alone, since the program was compiled from IR of the simt stage",
        ),
    ],
)
def test_a_failed_save_leaves_the_old_file_and_no_other(path, save, error, message):
    path.write_text("old")
    with pytest.raises(error, match=message):
        save(path)
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "old"


def test_the_old_file_stays_whole_until_the_new_one_is_on_the_disk(saved, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append(repr(trilith.load(saved, target="sm_80"))))
    head().save(saved)
    assert seen == ["<trilith.Program (x, y) for sm_80>"]
    assert repr(trilith.load(saved, target="sm_80")) == "<trilith.Program (logits, ids) for sm_80>"


def test_saving_follows_a_link_and_the_umask(path, tmp_path):
    (tmp_path / "link").symlink_to(path)
    (tmp_path / "plain").touch()
    head().save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and path.stat().st_mode == (tmp_path / "plain").stat().st_mode
