"""Seeing which kernels run."""

from trilith._runtime import Program
from trilith._torch.calls import forget_calls


def watch_launches(monkeypatch, see):
    """Calls `see` with each program that runs, and the names of the kernels that it launches."""
    run = Program.__call__

    def noting(program, *inputs):
        see(program, [launch.kernel for launch in program.launches(*inputs)])
        return run(program, *inputs)

    monkeypatch.setattr(Program, "__call__", noting)
    # On a GPU, a repeated call would go straight to a launcher.
    monkeypatch.setattr(Program, "_specialized", lambda *_: None)
    forget_calls()
