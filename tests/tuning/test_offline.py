import json
import subprocess
import sys
from dataclasses import asdict, replace

import pytest

import tvmopt
from tvmopt.builder import bundle
from tvmopt.builder.logs import Schedule
from tvmopt.rules import registry
from tvmopt.runtime.abi.spec import Spec
from tvmopt.runtime.tools.rounds import ROUND, time_round
from tvmopt.tuning.search import Search
from tvmopt.tuning.task import Task

from .support import HOST, PLAIN, SPACE, read_log, tried, tune_sgd

RUNTIME_ALONE = """
import pathlib, sys
sys.modules.update(dict.fromkeys(["tvm", "xgboost", "torch", "tvmopt.compiler", "tvmopt.builder"]))
from tvmopt.runtime.tools import rounds
rounds.FOOTPRINT = 1 << 20
rounds.time_round(pathlib.Path(sys.argv[1]), threads=1)
"""


def test_imported_times_train_the_model_for_the_next_round(tmp_path, monkeypatch):
    logs, folder = tmp_path / "logs", tmp_path / "round"
    assert tune_sgd(logs, 8, export_round=folder)["trials"] == 0 and not logs.exists()
    subprocess.run([sys.executable, "-c", RUNTIME_ALONE, folder], check=True)
    [times] = json.loads((folder / "times.json").read_text())["kernels"].values()

    learnt, evolve = [], Search._evolve
    monkeypatch.setattr(Search, "_evolve", lambda *args: learnt.extend(args[1]) or evolve(*args))
    first = tune_sgd(logs, 2, import_times=folder, export_round=folder)
    assert [trial["cost"] for trial in learnt] == [trial["cost"] for trial in times["trials"]]
    assert first["trials"] == 8 and read_log(first)["winner"] == times["winner"]

    earlier = tried(first)
    again = json.loads(time_round(folder, tmp_path / "second.json").read_text())["kernels"]["sgd_f32"]
    assert first["share"] > 0 and first["over_unscheduled"] > 0
    winner, *new = (SPACE.knobs(trial["knobs"]) for trial in again["trials"])
    assert winner == SPACE.knobs(times["winner"]["knobs"])
    for _ in range(2):
        found = tried(tune_sgd(logs, None, import_times=tmp_path / "second.json"))
        assert found == list(dict.fromkeys([*earlier, winner, *new]))
    assert len(new) == 2


def test_times_that_do_not_fit_are_refused_whole(tmp_path):
    logs, rules = tmp_path / "logs", ["sgd", "lion"]
    tvmopt.tune(rules, **PLAIN, trials=1, logs=logs, export_round=tmp_path / "round")
    path = time_round(tmp_path / "round")
    text = path.read_text()
    digest = json.loads(text)["kernels"]["lion_f32"]["digest"]
    for content, options, message in [
        (text, {"target": "riscv64"}, "that the round was exported with"),
        (text, {"dtypes": "bf16"}, "that the round was exported with"),
        (text.replace(digest, "0"), {}, "lion_f32 has changed since"),
        (text[:-20], {}, "damaged"),
        (text.replace('"cost": ', '"cost": -'), {}, "damaged"),
        (text.replace('"format": 1', '"format": 2'), {}, "newer"),
    ]:
        path.write_text(content)
        with pytest.raises(tvmopt.Error, match=message):
            tvmopt.tune(rules, **PLAIN, **options, logs=logs, import_times=path)
        assert not logs.exists()
    path.write_text(text)
    assert [result["trials"] for result in tvmopt.tune(rules, **PLAIN, logs=logs, import_times=path)] == [
        1,
        1,
    ]


def test_a_round_with_no_bare_loop_or_run_time_values_is_timed_as_older_releases_did(tmp_path):
    task = Task(registry.find("sgd"), Spec("sgd"), HOST, tmp_path)
    schedules = [SPACE.default, SPACE.unscheduled, replace(SPACE.default, unroll=2, tile=1 << 16)]
    modules = [(HOST, [(task.kernel, Schedule(knobs, ROUND + task.digest))]) for knobs in schedules]
    bundle.write(modules, tmp_path / "round")
    result = tune_sgd(tmp_path, None, import_times=time_round(tmp_path / "round"))
    assert result["share"] is None and read_log(result)["winner"]["knobs"] == asdict(schedules[2])


def test_an_ordinary_bundle_is_not_a_round(adamw_bundle):
    with pytest.raises(tvmopt.FormatError, match="not a tuning round"):
        time_round(adamw_bundle)
