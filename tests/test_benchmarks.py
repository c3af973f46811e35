"""The benchmark harness on tiny inputs. Nothing here depends on how fast anything runs."""

import json
import math
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import bags, floor, report
from benchmarks.cases import TITLES, Rival, all_cases
from benchmarks.contestants import CONTESTANTS, Stepper
from benchmarks.measure import Comparison, Result, measure
from benchmarks.release import RELEASE
from benchmarks.workloads import Dense, Network, Table, gpt2_shapes

TINY = partial(Dense, [(1000,), (3, 7)])


def case(name, source=TINY, **changes):
    (found,) = (case for case in all_cases() if case.name == name)
    rivals = [rival for rival in found.rivals if rival.name != RELEASE]
    return replace(found, **{"source": source, "rivals": rivals, **changes})


def test_every_case_names_known_contestants():
    cases = all_cases()
    assert {case.name.split("/")[0] for case in cases} == TITLES.keys()
    assert report.CHARTED.keys() <= {case.name for case in cases}
    used = {name for case in cases for name in (case.ours, *(rival.name for rival in case.rivals))}
    assert used == {"floor", "bare loop", *CONTESTANTS}


def test_gpt2_has_its_published_size():
    assert sum(map(math.prod, gpt2_shapes())) == 124_439_808


def test_command_writes_tables_json_and_chart(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(command, "all_cases", lambda: [case("rule/adamw"), case("rule/sgd")])
    monkeypatch.setattr(command, "_use_threads", lambda count: None)
    outputs = ["--json", str(tmp_path / "out.json"), "--chart", str(tmp_path / "images/out.png")]
    command.main(["rule/adam*", "--against", "torch fused", "--rounds", "2", *outputs])

    (result,) = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert {name: found["rounds"] for name, found in result["rivals"].items()} == {"torch fused": 2}
    assert re.search(r"\| `rule/adamw` \| .* ms \| .*× \(.*\) \| torch fused 1.2×: ", capsys.readouterr().out)
    assert (tmp_path / "images/out.png").read_bytes().startswith(b"\x89PNG")


def test_the_goals_meet_the_last_release_and_no_heavy_peer(capsys):
    command.main(["--goals", "--list"])
    listed = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert listed["narrow/adamw-8bit"] == f"bare loop, torch fused, {RELEASE}"
    assert {"8bit/lion", "8bit/sgd", "list/500"} <= listed.keys()
    assert all(RELEASE in rivals for name, rivals in listed.items() if name != "scale/tensors")


def test_the_report_names_the_cases_that_are_slower_than_the_release():
    def result(name, theirs):
        return Result(name, 1, {RELEASE: Comparison.of([1] * 3, theirs, 1)}, {}, None, None, None, None)

    noisy, slower = result("rule/adam", [0.9, 0.99, 1.1]), result("rule/sgd", [0.8, 0.9, 0.9])
    assert report.markdown({}, [noisy]).endswith("of 1 cases: none.")
    assert report.markdown({}, [noisy, slower]).endswith("of 2 cases: `rule/sgd` 0.90× (0.85–0.90).")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torch/500", *(x.name for x in all_cases() if x.name.startswith("8bit"))])
def test_the_last_release_steps_beside_todays_code(name):
    result = measure(case(name, rivals=[Rival(RELEASE)]), rounds=1)
    if "git" in result.skipped.get(RELEASE, ""):
        pytest.skip(f"this checkout lacks {RELEASE}")
    assert not result.skipped and result.rivals.keys() == {RELEASE}


def test_unknown_case_is_refused(capsys):
    with pytest.raises(SystemExit):
        command.main(["rule/nothing"])
    assert "no case matches 'rule/nothing'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("rows/adagrad", partial(Table, (100, 8), 30)),
        ("torch/500-clip", TINY),
        ("torch/iteration", partial(Network, 1, 8, 4)),
        ("torch/forward-backward", partial(Network, 1, 8, 4)),
    ],
)
def test_other_workloads_run(name, source):
    result = measure(case(name, source), rounds=1)
    assert len(result.rivals) == 1 and not result.skipped


def test_peers_that_are_missing_or_leave_a_weight_are_skipped(monkeypatch):
    def leaves_one(params, rule, lr):
        def step():
            for param in params:
                param.detach().view(-1)[:999].sub_(lr * param.grad.view(-1)[:999])

        return Stepper(step)

    monkeypatch.setitem(CONTESTANTS, "careless", leaves_one)
    monkeypatch.setitem(CONTESTANTS, "absent", lambda *_, **__: __import__("no_such_peer"))
    result = measure(case("rule/adamw", rivals=[Rival("careless"), Rival("absent")]), rounds=1)
    assert not result.rivals
    assert "did not update every weight" in result.skipped["careless"]
    assert "no_such_peer" in result.skipped["absent"]


def test_floor_and_scaling_compare_equal_work(monkeypatch):
    monkeypatch.setattr(floor, "best_loop", lambda shape: ("", floor.Loop(1, 0, 1000, None)))
    monkeypatch.setattr("benchmarks.measure.interleave", lambda names, *_, **__: dict.fromkeys(names, [1.0]))
    rivals = [Rival("floor"), Rival("tvmopt", source=partial(Dense, [(100,)]))]
    result = measure(case("rule/adamw", partial(Dense, [(1000,)]), rivals=rivals), rounds=1)
    assert [found.ratio for found in result.rivals.values()] == [28, 10]  # AdamW moves 28 bytes an element


def test_floor_loops_move_the_bytes_that_they_claim():
    buffer = np.ones(2**14, np.float32)
    for loop in floor.streams(buffer).values():
        buffer[:] = 1
        loop.runner.timed()
        assert 4 * (buffer == 2).sum() * (2 * loop.updated + loop.read) == loop.moved * loop.updated > 0


@pytest.mark.parametrize(("target", "verdict"), [(3, "met"), (3.5, "within noise"), (4.5, "missed")])
def test_ratios_pair_the_rounds(target, verdict):
    found = Comparison.of([1, 10, 1, 10, 1, 99], [1, 20, 3, 40, 5], target)
    assert (found.low, found.ratio, found.high, found.verdict) == (2, 3, 4, verdict)


def test_bags_run_with_or_without_their_peer(capsys):
    options = {"height": 50, "width": 8, "bags": 6, "length": 3, "rounds": 1}
    bags.main([f"--{name}={value}" for name, value in options.items()])
    printed = capsys.readouterr().out
    assert "18 indices" in printed and all(f"| {name} |" in printed for name in bags.CONTESTANTS)
