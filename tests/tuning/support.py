import json
from pathlib import Path

import tvmopt
from tvmopt.builder.space import Space
from tvmopt.compiler import targets
from tvmopt.compiler.front.kernel import describe
from tvmopt.rules import registry
from tvmopt.runtime.abi.spec import Spec

HOST = targets.host()
SPACE = Space(HOST, describe(registry.find("sgd"), Spec("sgd")).layout)
PLAIN = {"switches": {"momentum": False}}


def tune_sgd(logs, trials, **options):
    [result] = tvmopt.tune("sgd", **PLAIN, trials=trials, logs=logs, **options)
    return result


def read_log(result):
    return json.loads(Path(result["log"]).read_text())


def tried(result):
    return [SPACE.knobs(trial["knobs"]) for trial in read_log(result)["trials"]]
