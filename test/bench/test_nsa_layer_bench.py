"""The check and the share of the benchmark of NSA's layer."""

from bench.cases.nsa_layer import OUTSIDE, is_outside, layer_case
from bench.jobs import prepare
from bench.publish import _shares
from bench.timers import COLD_L2


def test_a_right_step_passes_and_a_wrong_one_fails():
    case = layer_case("small", 32, 4, 1, 16, 700)
    trial = prepare(case, case.contenders[0], "cpu")
    found = trial.run()
    assert all(error.passes for error in trial.check(found).values())
    errors = trial.check(found | {"output": found["output"] * 1.03, "dx": found["dx"] / 0})
    assert [name for name, error in errors.items() if not error.passes] == ["output", "dx"]


def test_the_share_counts_all_but_the_op_and_the_products():
    outside = ["nsa_rotation_backward", "nsa_gates", "move_tokens", "void at::native::vectorized_elementwise_kernel"]
    assert list(filter(is_outside, ["nsa_selected_dkv", "nvjet_tst_256x128", *outside])) == outside
    seconds = {COLD_L2.name: {"median": 0.04}, OUTSIDE.name: {"median": 0.001}}
    assert "2.5%" in _shares(
        {"layer": {"contenders": {"trilith": {"seconds": seconds, "correct": True}}}}, OUTSIDE.name
    )
