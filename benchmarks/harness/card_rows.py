"""The rows that every operator has on a GPU: linattn beside a copy of its bytes and its peers."""

from collections.abc import Generator, Mapping
from typing import NamedTuple

from harness.bench import Bench, describe
from harness.problem import (
    FORWARD,
    STEP,
    Contender,
    Function,
    Problem,
    WrongResultError,
    output_only,
    total_bytes,
)
from harness.tables import Row, milliseconds
from harness.timing import Card

Outcome = float | str  # a peer's seconds, or the reason why it has none


class Peer(NamedTuple):
    function: Function
    bound: float | None  # of its output alone; None if it computes another function

    def contender(self, problem: Problem, pass_name: str) -> Contender:
        if self.bound is None:
            return problem.yardstick(pass_name, self.function)
        check = problem.check(FORWARD, self.bound)
        of_output = check._replace(select=lambda results: check.select(output_only(results)))
        return Contender(problem.call(pass_name, self.function), of_output)


def fault_of(peer: Contender) -> str | None:
    """Runs a peer once, and says why it cannot be timed. That does not fail the benchmark."""
    try:
        if peer.check is None:
            peer.call()
        peer.verify("its output")
    except WrongResultError as error:
        return str(error)
    except Exception as error:
        return f"raised {describe(error)}"
    return None


def outcome_of(card: Card, peer: Contender, pass_name: str) -> Outcome:
    try:
        return card.median_seconds(peer.call, as_graph=pass_name == STEP)
    except Exception as error:
        return f"raised {describe(error)}"


def peer_cell(bench: Bench, name: str, outcome: Outcome, ours: float | None, where: str) -> str:
    if isinstance(outcome, str):
        bench.note(f"{name}: {outcome}", where)
        return "not timed"
    return milliseconds(outcome) + (f" ({outcome / ours:.3g}x)" if ours else "")


def card_rows(
    bench: Bench,
    case: str,
    problem: Problem,
    peers: Mapping[str, Peer | None] | None = None,
    *,
    with_copy: bool = True,
) -> Generator[Row, None, dict[str, float]]:
    """Yields a row for each pass, and returns linattn's seconds in those that were right.

    A peer of None has a column, but does not serve this case.
    """
    card, seconds = bench.card, dict[str, float]()
    problem.expected(problem.passes[-1])  # so that the reference runs once for both passes
    for pass_name in problem.passes:
        where, as_graph = f"{case}, {pass_name}", pass_name == STEP
        row = {"case": case, "pass": pass_name, "linattn": "WRONG"}
        copy_columns = ["copy", "of copy bandwidth"] if with_copy else []
        row |= dict.fromkeys([*copy_columns, *(peers or {}), "extra memory", "largest error"], "")
        ours = problem.contender(pass_name)
        try:
            row["largest error"] = f"{ours.verify('linattn'):.1e}"
        except WrongResultError as error:
            bench.fail(str(error), where)
        else:
            mine = seconds[pass_name] = card.median_seconds(ours.call, as_graph=as_graph)
            row["linattn"] = milliseconds(mine)
            if with_copy:
                copy = card.copy_seconds(problem.least_traffic(pass_name), as_graph=as_graph)
                row |= {"copy": milliseconds(copy), "of copy bandwidth": f"{copy / mine:.1%}"}
            if (extra := card.extra_bytes(ours.call)) is not None:
                row["extra memory"] = f"{extra / total_bytes(problem.inputs):.0%}"
        for name, peer in (peers or {}).items():
            if peer is not None:
                theirs = peer.contender(problem, pass_name)
                outcome = fault_of(theirs) or outcome_of(card, theirs, pass_name)
                row[name] = peer_cell(bench, name, outcome, seconds.get(pass_name), where)
        yield row
    return seconds
