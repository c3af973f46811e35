"""Turns a target in TVM's own terms into one whose needs a bundle can check."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

import tvm
from tvm.target import codegen

from ...runtime.devices.machine import FEATURES, Requirements, architecture
from ...runtime.errors import InvalidTypeError, InvalidValueError, unknown
from . import gpu, presets

_LONGEST = 10_000
_TRIPLES = {
    "x86_64": r"x86_64(-\w+)*-linux(-gnu)?",
    "aarch64": r"(aarch64|arm64)(-\w+)*-linux(-gnu)?",
    "armv7l": r"arm(v[78]\w*)?(-\w+)*-linux-gnueabihf",
    "riscv64": r"riscv64(-\w+)*-linux(-gnu)?",
}
_READ = ("kind", "mtriple", "mcpu", "mattr", "mabi", "mfloat-abi")
_DESCRIPTIVE = ("tag", "keys", "host", "device", "model", "num-cores", "vector-width")


def llvm_features(config: Mapping[str, Any]) -> set[str]:
    return set(map(str, codegen.llvm_get_cpu_features(tvm.target.Target(dict(config)))))


def from_tvm(given: Any) -> presets.Target:
    config = _config(given)
    if config.get("kind") == "cuda" and isinstance(config.get("arch"), str):
        return _gpu(config)
    if config.get("kind") != "llvm":
        raise InvalidValueError(f"the target {_shown(given)} must be of kind llvm, or cuda with an arch")
    for key in config:
        if key not in (*_READ, *_DESCRIPTIVE) and not str(key).startswith("feature."):
            raise InvalidValueError(unknown("target option", key, _READ))
    arch = _architecture(config)
    baseline = presets.BASELINES[arch]
    asked = {**baseline, **_model(config, baseline)}
    attributes = [*(name for name in baseline.get("mattr", []) if name[0] == "+"), *_attributes(config)]
    offered = llvm_features({**asked, "mattr": attributes})
    for attribute in attributes:
        if attribute[0] == "+" and attribute[1:] not in offered and f"-{attribute[1:]}" not in attributes:
            raise InvalidValueError(f"LLVM has no feature {attribute[1:]!r} for {arch}")
    # The model still guides LLVM's scheduling, but no instruction is used that a loader can't check for.
    features = tuple(name for name, feature in FEATURES[arch].items() if feature.llvm in offered)
    checked = presets.baseline_with(arch, features)
    unchecked = sorted((offered | llvm_features(asked)) - llvm_features(checked))
    asked["mattr"] = [*(f"-{name}" for name in unchecked), *checked["mattr"]]
    digest = hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:6]
    return presets.cpu_target(f"{asked.get('mcpu', arch)}-{digest}", asked, Requirements(arch, features))


def _gpu(config: Mapping[str, Any]) -> presets.Target:
    """The module has code for the CPU beside the GPU, too."""
    asked, host = gpu.find(config["arch"].lower()), config.get("host")
    arch = _architecture(host if isinstance(host, Mapping) else {})
    for found in (asked, *gpu.PRESETS.values()):
        if (found.requires.cuda, found.requires.arch) == (asked.requires.cuda, arch):
            return found
    raise InvalidValueError(f"a bundle for {asked.name} beside an {arch} CPU must be built on {arch}")


def _shown(given: Any) -> str:
    return repr(str(given)[:200])


def _config(given: Any) -> dict[str, Any]:
    if isinstance(given, tvm.target.Target):
        return json.loads(str(given))
    if isinstance(given, Mapping):
        return dict(given)
    if not isinstance(given, str):
        raise InvalidTypeError(f"the target is a {type(given).__name__}, expected a preset or a TVM target")
    if len(given) > _LONGEST:
        raise InvalidValueError(f"the target is longer than the limit of {_LONGEST} characters")
    text = given.strip()
    if text.startswith("{"):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InvalidValueError(f"the target {_shown(given)} is not valid JSON: {error}") from None
    kind, *options = text.lower().split()
    if kind in ("llvm", "cuda"):  # the form of TVM's older releases, which most published examples have
        pairs = (option.lstrip("-").partition("=") for option in options)
        return {"kind": kind, **{key: value for key, _, value in pairs}}
    tags = tvm.target.list_tags()
    if kind not in tags or options:
        raise InvalidValueError(unknown("TVM target tag", text, sorted(map(str, tags))))
    return _config(tags[kind])


def _architecture(config: Mapping[str, Any]) -> str:
    triple = str(config.get("mtriple") or presets.BASELINES[architecture()]["mtriple"])
    for arch, pattern in _TRIPLES.items():
        if re.fullmatch(pattern, triple):
            for key, abi in {"mabi": "lp64d", "mfloat-abi": "hard"}.items():
                if config.get(key, abi) != abi:
                    raise InvalidValueError(f"{key}={config[key]} is not the ABI of Linux on {arch}")
            return arch
    known = ", ".join(baseline["mtriple"] for baseline in presets.BASELINES.values())
    raise InvalidValueError(
        f"tvmopt can't build for the triple {_shown(triple)}; it builds for {known}, and for other systems "
        "by a name such as cortex-m4, wasm32 or macos-arm64"
    )


def _model(config: Mapping[str, Any], baseline: Mapping[str, Any]) -> dict[str, str]:
    """TVM would log an unknown model and go on with a generic one."""
    model = str(config.get("mcpu") or "generic")
    if model == "generic":
        return {}
    known = sorted(map(str, codegen.llvm_get_cpu_archlist(tvm.target.Target(baseline))))
    if model not in known:
        raise InvalidValueError(unknown(f"{baseline['mtriple']} CPU", model, known))
    if baseline["mtriple"][:3] != "arm" and not {"64bit", "neon"} & llvm_features(
        {**baseline, "mcpu": model}
    ):
        raise InvalidValueError(f"{model} is not a 64-bit application CPU")
    return {"mcpu": model}


def _attributes(config: Mapping[str, Any]) -> list[str]:
    given = config.get("mattr") or []
    attributes = given.split(",") if isinstance(given, str) else given
    if not isinstance(attributes, list | tuple) or not all(
        re.fullmatch(r"[+-][\w.-]+", str(attribute).strip()) for attribute in attributes
    ):
        raise InvalidValueError(f"mattr is {_shown(given)}, expected features such as +avx2 or -neon")
    return [str(attribute).strip() for attribute in attributes]
