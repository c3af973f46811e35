"""How the command starts and stops."""

import os
import subprocess
import sys

import pytest

import tvmopt
from tests.harness import ROOT, python
from tvmopt.rules import registry


def test_version_and_help(cli):
    assert cli("--version") == f"tvmopt {tvmopt.__version__}\n"
    assert cli() == cli("--help") == cli("-h")
    for command in ("list", "show", "tune", "build", "inspect", "verify", "bench", "time"):
        assert f"\n  {command} " in cli()
        assert f"Usage: tvmopt {command}" in cli(command, "--help")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["biuld"], "build"),
        (["build", "sgd"], "--output"),
        (["build", "sgd", "-o", ""], "empty"),
        (["build", "sgd", "-o", "x", "--dtpye", "bf16"], "--dtype"),
        (["verify"], "DIR"),
        (["tune", "sgd", "--trials", "0"], "--trials"),
        (["bench", "--size", "9^99999"], "2^34"),
        (["bench", "--threads", "many"], "--threads"),
    ],
)
def test_misuse_is_one_line(cli, arguments, words):
    assert words in cli.refusal(*arguments, status=2)


def test_user_text_stays_text(cli):
    assert "[/red] :smile: a b\\x1b[2J" in cli.refusal("inspect", "[/red] :smile: a\nb\x1b[2J")


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (KeyboardInterrupt(), 130, "error: interrupted\n"),
        (MemoryError(), 1, "error: out of memory\n"),
        (tvmopt.BuildError("one\n  two"), 1, "error: one two\n"),
        (ZeroDivisionError("odd"), 1, "error: unexpected ZeroDivisionError: odd"),
    ],
)
def test_whatever_stops_a_command_is_one_line(cli, monkeypatch, error, status, line):
    def fail():
        raise error

    monkeypatch.setattr(registry, "registered", fail)
    found, _, err = cli.run("list")
    assert found == status and err.startswith(line) and err.count("\n") == 1


def test_output_that_cannot_be_written():
    def listed_to(file):
        done = subprocess.run([sys.executable, "-m", "tvmopt", "list"], stdout=file, stderr=subprocess.PIPE)
        return done.returncode, done.stderr.decode()

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed_pipe, open("/dev/full", "wb") as full_disk:
        assert listed_to(closed_pipe) == (141, "")
        assert listed_to(full_disk) == (1, "error: [Errno 28] No space left on device\n")


def test_reading_commands_load_no_compiler(adamw_bundle):
    script = """
import sys
from tvmopt.cli import app
from tvmopt.runtime.commands.program import run
for arguments in (["--help"], ["build", "--help"], ["list"], ["list", "adamw"], ["inspect", sys.argv[1]]):
    assert run(app, "tvmopt", arguments) == 0
assert not {"tvm", "tvm_ffi", "torch", "xgboost"} & set(sys.modules)
"""
    assert "adamw_f32" in python("-c", script, adamw_bundle)


def test_torch_is_imported_for_a_rule_file_alone(adamw_bundle, rule_file, tmp_path):
    (tmp_path / "torch.py").write_text("open('imported', 'w').close()\nraise ImportError")
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(ROOT)}}
    assert "passed" in python("-m", "tvmopt", "verify", adamw_bundle, **options)
    assert not (tmp_path / "imported").exists()
    rule_file.write_text(f"{rule_file.read_text()}\ntry:\n    import torch\nexcept ImportError:\n    pass\n")
    assert "glide" in python("-m", "tvmopt", "list", rule_file, **options)
    assert (tmp_path / "imported").exists()
