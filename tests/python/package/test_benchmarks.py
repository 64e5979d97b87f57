"""benchmarks/run.py at tiny sizes: every case runs, and no wrong result is timed."""

import importlib
import math
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import linattn

BENCHMARKS = Path(__file__).resolve().parents[3] / "benchmarks"
CPU = ["--quick", "--threads", str(torch.get_num_threads())]
GPU = ["--rehearse", "--tuning", "0"]


@pytest.fixture
def module(monkeypatch):
    """Imports a module of the benchmarks."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.fixture
def run(module, capsys):
    """Runs run.py in this process, and returns its output and its exit message or status."""

    def call(*arguments):
        try:
            module("run").main(list(arguments))
        except SystemExit as stop:
            return capsys.readouterr().out, stop.code
        return capsys.readouterr().out, None

    return call


def rows_in(output):
    return sum(x.startswith("| ") for x in output.splitlines()) - output.count("\n|---")


def assert_ran_all(output, listing):
    cases = len(listing.splitlines())
    assert f"Cases run: {cases}. Left out for lack of time: 0." in output
    assert rows_in(output) >= cases > 40


def test_every_case_of_a_gpu_runs_in_a_rehearsal(run):
    output, failure = run(*GPU)
    assert failure is None
    assert_ran_all(output, run(*GPU, "--list")[0])
    assert "| not timed |" not in output


@pytest.mark.extended
def test_every_case_of_the_cpu_runs(run, tmp_path):
    """Some cases change the allocator's settings, so they get a process of their own."""
    plot = tmp_path / "lengths.png"
    command = [sys.executable, BENCHMARKS / "run.py", "--quick", "--plot", plot]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert_ran_all(result.stdout, run("--list")[0])
    assert plot.stat().st_size > 0


FAULTS = {  # what goes wrong with an output, and the passes whose checks must see it
    "output": (lambda y: 1.03 * y, {"forward", "with backward"}),
    "nan": (lambda y: math.nan * y, {"forward", "with backward"}),
    "gradients": (lambda y: y + 0.03 * (y - y.detach()), {"with backward"}),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("where", [CPU, [*GPU, "--cases", "8192"]], ids=["cpu", "gpu"])
def test_a_wrong_result_is_not_timed_and_fails_the_run(run, module, monkeypatch, where, fault):
    conv, (spoil, wrong_passes) = module("operators.conv"), FAULTS[fault]
    right = conv.ours
    monkeypatch.setattr(conv, "ours", lambda *inputs: spoil(right(*inputs)))
    output, failure = run(*where, "--only", "conv/peers" if where is CPU else "conv")
    assert set(re.findall(r"(forward|with backward): linattn is wrong", failure)) == wrong_passes
    timed = re.findall(r"\| (forward|with backward) \| \d", output)
    assert set(timed) == {"forward", "with backward"} - wrong_passes


def test_a_wrong_peer_is_not_timed(run, module, monkeypatch):
    """That fails a run on the CPU. On a GPU it gets a line."""
    monkeypatch.setattr(module("operators.conv"), "depthwise_silu", lambda x, w, b: x * w[:, 0] + b)
    assert "`silu` is wrong" in run(*CPU, "--only", "conv")[1]
    output, failure = run(*GPU, "--only", "conv", "--cases", "8192")
    assert failure is None
    assert output.count("| not timed |") == 2
    assert "- torch: its output is wrong" in output


@pytest.mark.parametrize("lost", ["state", "gradient"])
def test_the_gpus_check_sees_a_carry_that_is_lost_between_two_parts(module, lost):
    case = next(x for x in module("operators.gates").CARD_CASES if x.decays_weakly)
    problem = replace(case, shape=(1, 1, *case.shape[2:])).draw("cpu")

    def in_two_parts(carry, *inputs):
        state, outs = None, []
        for q, k, v, g, beta in zip(*(x.chunk(2, 2) for x in inputs), strict=True):
            out, state = linattn.linear_attention_with_state(
                q, k, v, state, feature_map="l2norm", normalize=False, log_decay=g, beta=beta
            )
            state = linattn.State(carry(state.kv), state.z)
            outs.append(out)
        return torch.cat(outs, 2)

    def verify(carry):
        name = "forward" if lost == "state" else "with backward"
        return problem.contender(name, lambda *xs: in_two_parts(carry, *xs)).verify("linattn")

    assert verify(torch.clone) < 1e-2
    with pytest.raises(module("harness.problem").WrongResultError):
        verify(torch.zeros_like if lost == "state" else torch.detach)


def test_what_surrounds_the_peers_attention_makes_it_mamba2(module):
    gates, rules = module("operators.gates"), module("operators._rules")
    problem = rules.Case(gates.SSD, (2, 4, 40, 16), torch.float32, sharing=2).draw("cpu")

    def attention(q, k, v, g):
        return 4 * rules.TOKEN.attend(linattn, q, k, v, g)  # which scales by 1 / sqrt(16)

    composed = partial(module("peers.fla").state_space, attention)
    assert problem.contender("forward", composed).verify("the peer") < 1e-5


def test_a_missed_goal_gets_a_line(run, module, monkeypatch):
    bench = module("harness.bench")
    times = iter([[3.0, 9.0, 1.0], [1.0, 9.0, 1.0]])
    monkeypatch.setattr(bench, "best_times", lambda x, _: dict(zip(x, next(times), strict=True)))
    output, failure = run(*CPU, "--only", "conv/peers")
    assert failure is None
    missed = "- Missed: 3x should be at most 1.5x (at forward, of `silu`'s time)"
    assert re.findall("- Missed.*", output) == [missed]


def test_a_case_is_left_out_if_it_might_not_end_in_time(run, module, monkeypatch):
    """Each case takes 10 s on this clock."""
    conv, now = module("operators.conv"), [0]
    draw = conv.draw

    def slow_draw(*arguments):
        now[0] += 10
        return draw(*arguments)

    monkeypatch.setattr(conv, "draw", slow_draw)
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    output, failure = run(*GPU, "--only", "conv", "--seconds", "25")
    assert failure is None
    assert "Cases run: 2. Left out for lack of time: 3." in output
    assert run(*GPU, "--only", "conv", "--seconds", "0")[1] == "No case fitted the time."


def test_cases_are_chosen_by_operator_and_by_name(run):
    chosen, _ = run("--list", "--only", "conv", "gates/threads", "--cases", "backward")
    channels_first = [f"conv/channels_first {dtype}" for dtype in ("float32", "bfloat16")]
    cases = ["gates/threads", "conv/peers", *channels_first]
    assert chosen.splitlines() == [f"{case} with backward" for case in cases]
    for arguments in (["--only", "convolution"], ["--only", "conv", "--cases", "kda"]):
        assert run(*arguments) == ("", 2)
