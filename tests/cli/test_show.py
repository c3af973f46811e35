import pytest
import tvm

import tvmopt.te


def test_the_definition_is_the_default_stage_and_parses_back(cli):
    text = cli("show", "SGD", "--set", "momentum=0.9", "--shape", "8x16", "--dtype", "bf16")
    assert text.startswith("# sgd_momentum_bf16_nearest\n")
    expected = tvmopt.te.prim_func("sgd", (8, 16), "bfloat16", momentum=True)
    assert text.partition("\n")[2].strip() == expected.script().strip()
    assert len(tvm.script.from_source(text).params) == 7


def test_switches_take_their_defaults_and_lists_give_several_kernels(cli):
    assert list(cli.json("show", "rmsprop", "--dtype", "f32,f16")) == [
        "rmsprop_f32",
        "rmsprop_f16_nearest",
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--stage", "Scheduled", "--target", "x86-64-v3"], ["def update(", "float32x8"]),
        (["--stage", "scheduled", "--target", "sm_90", "--rows"], ["# adagrad_f32_rows", "threadIdx.x"]),
        (["--stage", "asm", "--target", "x86-64-v3"], ["adagrad_f32_update:", "vsqrtps"]),
        (["--stage", "asm", "--target", "aarch64"], ["adagrad_f32_update:", "fsqrt"]),
        (["--stage", "cuda", "--state", "8bit"], ["__global__", "adagrad_f32_state_8bit_update("]),
    ],
)
def test_later_stages(cli, arguments, words):
    text = cli("show", "adagrad", *arguments)
    assert [word for word in words if word not in text] == []


def test_what_a_rule_file_prints_stays_out(cli, rule_file):
    text = cli("show", rule_file)
    assert "mean: T.Buffer" in text and "loading" not in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--stage", "ptx"], "unknown --stage value 'ptx'"),
        (["--stage", "asm", "--target", "sm_80"], "use --stage cuda"),
        (["--stage", "cuda", "--target", "aarch64"], "use --stage asm"),
        (["--stage", "asm", "--shape", "4"], "a kernel takes any shape"),
        (["--state", "8bit"], "add --stage scheduled"),
        (["--dtype", "bf16", "--weights", "split"], "add --stage scheduled"),
        (["--rows"], "add --stage scheduled"),
        (["--set", "nesterov=true"], "nesterov needs momentum"),
    ],
)
def test_refusals(cli, arguments, words):
    assert words in cli.refusal("show", "sgd", *arguments)


def test_a_malformed_shape(cli):
    assert "expected a whole number" in cli.refusal("show", "sgd", "--shape", "4,wide", status=2)
