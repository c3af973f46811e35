"""The tuning of the products' tile. Nothing here depends on how fast anything runs."""

import json

import pytest

import tvmopt
from benchmarks import products as benchmark
from tests.harness import ROOT, normal, refused, run
from tvmopt.builder import logs
from tvmopt.builder.tile_log import TileLog
from tvmopt.compiler import targets
from tvmopt.compiler.products import tile
from tvmopt.runtime.errors import BuildError
from tvmopt.tuning import products

HOST = targets.host()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where tuning writes, with no shipped log behind it."""
    monkeypatch.setattr(logs, "user_folder", lambda: tmp_path)
    monkeypatch.setattr(logs, "SHIPPED", tmp_path / "none")
    return tmp_path


def test_a_run_resumes_and_its_trace_reaches_new_optimizers_and_changes_no_bit(folder, rng, monkeypatch):
    weight, grad = normal(rng, (70, 130)), normal(rng, (70, 130))
    untuned = run("muon", [weight], [[grad]])
    [first] = tvmopt.tune(["muon", "normuon"], trials=2)
    [second] = tvmopt.tune("muon", trials=3)
    assert [(x["trials"], x["resumed"], x["failed"]) for x in (first, second)] == [(2, 0, 0), (3, 2, 0)]
    log = TileLog.read(path := logs.tile_log_path(folder, HOST, "float32"))
    log.winner["kept"] = True
    log.write(path)
    replayed, scheduled = [], tile.scheduled
    monkeypatch.setattr(tile, "scheduled", lambda *given: replayed.append(given[2]) or scheduled(*given))
    assert run("muon", [weight], [[grad]]) == untuned
    assert [json.loads(trace) for trace in replayed] == [log.winner["trace"]] * 2


def test_a_schedule_that_reorders_a_sum_is_caught():
    schedule = tile.scheduled("float32", False, "[[], []]", 1)
    schedule.reorder(*reversed(schedule.split(schedule.get_loops(schedule.get_sblock("sum"))[2], [8, 8])))
    with pytest.raises(BuildError, match="results differ"):
        products.TileRig(HOST, "float32").build(json.loads(tile.trace_of(schedule)), both=False)


def test_a_damaged_trace_never_reaches_tvm(folder, tmp_path_factory):
    text = (ROOT / "tuning_logs/x86-64-v4/products/f32.json").read_text()
    for place in (folder, given := tmp_path_factory.mktemp("given")):
        (path := logs.tile_log_path(place, HOST, "float32")).parent.mkdir(parents=True)
        path.write_text(text.replace("Reorder", "Reordre", 1))
    with pytest.warns(UserWarning, match="checksum"):
        assert logs.tile_trace(HOST, "float32", None) == (None, "default")
    with refused(tvmopt.FormatError, "f32.json", "checksum"):
        logs.tile_trace(HOST, "float32", given)


def test_every_shipped_winner_replays_on_both_forms():
    paths = sorted(logs.SHIPPED.glob("*/products/*.json"))
    assert paths
    for log in map(TileLog.read, paths):
        for form in (False, True):
            assert (
                "vectorized"
                in tile.scheduled(log.dtype, form, json.dumps(log.winner["trace"]), 1).mod.script()
            )


def test_tuning_elsewhere_is_refused_by_name(tmp_path):
    with refused(ValueError, "muon", "matrix products"):
        tvmopt.tune("muon", export_round=tmp_path / "round")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_model_ranks_candidates_and_each_trial_is_new_code():
    search = products.TileSearch(HOST, "float32", 0)
    trials = [x for new in products.rounds(search, products.TileRig(HOST, "float32"), [], 20) for x in new]
    assert len({search.code(json.dumps(trial["trace"])) for trial in trials}) == 20
    assert search._model.booster is not None


@pytest.mark.slow
def test_the_benchmark_on_tiny_inputs(capsys):
    benchmark.report_steps({"tiny": [(8, 20), (20, 8)]}, 2)
    benchmark.report_tile(2, 1, 1)
    rows = [line.split("|")[1].strip() for line in capsys.readouterr().out.splitlines() if line[:2] == "| "]
    assert rows == ["Muon's step", "tiny", "Search, 2 trials", "XGBoost", "random"]
