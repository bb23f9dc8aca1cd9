"""`trilith compile --shapes`."""

import re
from pathlib import Path

import pytest
import torch

import trilith
from trilith._cli.fill_cache import calls_of, compile_calls
from trilith._cli.main import main
from trilith._cli.shapes import read_shapes
from trilith._driver.builder import compile_call
from trilith._runtime import compiler, program, tuned
from trilith._runtime.sites import read_sites
from trilith._torch.calls import forget_calls
from trilith.dspark import markov_logits
from trilith.kda import fused_recurrent_kda
from trilith.nsa import window_attention

HEAD = """version = 1

[[dspark.markov_logits]]  # vocabulary-major
base_logits = "float16[4, 48]"
previous_token_ids = "int64[4]"
token_embedding = "float16[8, 16]"
projection_t = "float16[48, 16].T"
"""
WINDOW = """
[nsa.window_attention]
q = "float16[1, 9, 2, 16]"
k = "float16[1, 9, 1, 16]"
v = "float16[1, 9, 1, 16]"
window_size = 5
backward = true
"""
STRIDED = """
[[kda.fused_recurrent_kda]]
q = "float16[2, 1, 1, 16] strides [48, 48, 16, 1]"
k = "float16[2, 1, 1, 16]"
v = "float16[2, 1, 1, 16]"
g = "float16[2, 1, 1, 16]"
beta = "float16[2, 1, 1]"
"""


@pytest.fixture
def fill(tmp_path, monkeypatch):
    monkeypatch.setenv("TRILITH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(program, "_programs", {})
    monkeypatch.chdir(tmp_path)

    def run(contents, *options):
        Path("shapes.toml").write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return main(["compile", "--shapes", "shapes.toml", *(options or ("--target", "sm_75"))])

    yield run
    forget_calls()


@pytest.mark.slow
def test_later_calls_of_any_batch_and_length_compile_nothing(fill, monkeypatch, capsys):
    assert fill(HEAD + WINDOW + STRIDED) == 0
    first, second, _ = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"dspark.markov_logits, entry 1: \d more kernels? for sm_75", first)
    assert second.startswith("nsa.window_attention, entry 1: ")

    program._programs.clear()  # as in a new process
    for step in ("lower_to_simt", "generate_code"):
        monkeypatch.setattr(compiler, step, lambda *_: pytest.fail("compiled again"))
    q, k, v = (torch.randn(2, 7, heads, 16).half().requires_grad_() for heads in (2, 1, 1))
    logits, embedding, weight = (torch.randn(shape).half() for shape in ((3, 48), (8, 16), (48, 16)))
    x = torch.zeros(3, 1, 1, 16).half()
    with trilith.emulate("sm_75"):
        markov_logits(logits, torch.arange(3), embedding, weight.t())
        fused_recurrent_kda(torch.cat([x, x], 3)[..., :16], x, x, x, x[..., 0].clone())
        window_attention(q, k, v, 5)[0].sum().backward()
        sum(each.sum() for each in window_attention(q, k, v, 5)).backward()
    assert len(program._programs) == 5 and all(each.kernels for each in program._programs.values())


def test_the_schedules_tuned_for_this_gpu_are_compiled(fill, monkeypatch):
    [entry] = read_shapes(HEAD.encode())
    [(operator, fields)] = calls = calls_of(entry, "sm_80")
    [site] = read_sites(compile_call(operator, fields, "sm_80"))
    schedules = [tuned.TunedSchedule(site, {"0.workgroup.warps": 8})]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(tuned, "for_device", lambda device, target: schedules if device.type == "cuda" else [])
    *_, last = compile_calls(calls, "sm_80")
    assert "trilith.overrides" in last.ir("composite")


def test_an_op_needs_no_family():
    assert described(HEAD.replace("[dspark.", "[").encode()) == described(HEAD.encode()) and "[dspark." in HEAD


def described(data):
    def call(operator, fields):
        return operator.name, repr(fields), [each.stride() for _, each, _ in operator.operands(fields)]

    return [[call(*each) for each in calls_of(entry, "sm_90a")] for entry in read_shapes(data)]


@pytest.mark.parametrize(
    "variant",
    [
        HEAD.replace("\n", "\r\n").encode(),
        HEAD.encode("utf-8-sig"),
        HEAD.encode("utf-16"),
        HEAD.replace('"float16[4, 48]"', "' torch.float16 [4,48,] '").encode(),
        HEAD.replace("[[", "[").replace("]]", "]").encode(),
    ],
)
def test_other_spellings_mean_the_same(variant):
    assert described(variant) == described(HEAD.encode())


def test_the_example_lists_valid_calls_and_their_backward_passes():
    calls = described((Path(__file__).parents[2] / "examples/shapes.toml").read_bytes())
    assert [name for name, *_ in calls[0]] == ["nsa_training_forward", "nsa_training_backward"]
    page = (Path(__file__).parents[2] / "docs/ahead-of-time.md").read_bytes()
    assert all(calls) and all(described(re.search(rb"```toml\n(.*?)```", page, re.DOTALL)[1]))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "", "version: found None, expected the first line to be `version = 1`"),
        ("version = 1", "version = 2", "this trilith reads no newer file"),
        ('"int64[4]"', "int64[4]", "not TOML: Invalid value (at line 5, column 22)"),
        ("major", "\udce9", "line 3: found the byte 0xe9, expected UTF-8 text"),
        ("dspark.markov_logits", "markov", "found 'markov', expected a table such as"),
        ("markov_logits", "markov_logit", "dspark: found 'markov_logit', expected 'markov_logits'"),
        ("markov_logits", "load_deepspec_checkpoint", "expected one of add_correction, allocate"),
        ("base_logits", "baselogits", "entry 1: found the argument 'baselogits', expected 'base_logits'"),
        ("base_logits", "#", "missing 1 required positional argument: 'base_logits'"),
        ("int64[4]", "long[4]", "previous_token_ids: found 'long[4]', expected a number or a flag without quotes, or"),
        ("int64[4]", "int64[B]", "expected whole numbers between commas"),
        ("[4, 48]", "[4, 48,000]", "expected whole numbers between commas"),
        ("[4, 48]", "[9999999999, 9999999999, 9]", "expected fewer than 2^63 bytes"),
        ("int64[4]", "int64[4].T", "expected a matrix before .T"),
        ("int64[4]", "int64[4] strides []", "expected a stride for each size"),
        ("int64[4]", "int64[5]", "entry 1: previous_token_ids: found request count 5"),
        ("float16", "bfloat16", "sm_75 has no bfloat16"),
        ("base_logits", "backward = true\nbase_logits", "markov_logits has no backward kernels"),
        ("base_logits", "backward = 'no'\nbase_logits", "backward: found 'no', expected true or false"),
        (HEAD[12:], "", "found no call"),
    ],
)
def test_a_fault_is_named_before_anything_is_compiled(fill, capsys, old, new, message):
    assert fill(HEAD.replace(old, new).encode(errors="surrogateescape")) == 1
    output, error = capsys.readouterr()
    assert not output and error.startswith("shapes.toml: error: ") and message in error
    assert not list(Path("cache").iterdir())


def test_wrong_options_and_a_cache_that_cannot_be_written_are_usage_errors(fill, capsys):
    with pytest.raises(SystemExit, match="2"):
        fill(HEAD, "--target", "sm_80", "--emit", "tile")
    assert "--shapes: found emit beside it, expected --target alone" in capsys.readouterr().err
    Path("cache").write_text("a file, where the folder should be")
    with pytest.raises(SystemExit, match="2"):
        fill(HEAD)
    assert "cache" in capsys.readouterr().err
