"""The program that measures on an RPC device. It travels in a zip file with the runtime, and nothing else."""

import base64
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from tvmopt.runtime.abi.signature import tupled
from tvmopt.runtime.bundles import contents
from tvmopt.runtime.bundles.bundle import Bundle, Module
from tvmopt.runtime.devices.machine import Requirements
from tvmopt.runtime.errors import Error
from tvmopt.runtime.tools.rounds import Rig, Station


class Worker:
    """Each public method is a request. A bundle comes as its files' contents by name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def open(self, requires: dict[str, Any], threads: int | None) -> str:
        self._station = Station(Requirements(**tupled(requires)), threads)
        return self._station.hardware

    def set_up(self, *bundles: dict[str, str]) -> None:
        default, unscheduled, *bare = map(self._module, bundles)
        [spec] = default.layouts
        vars(self).pop("_rig", None)  # a small board can't hold two sets of scratch buffers
        self._rig = Rig(self._station, spec, default, unscheduled, *bare)

    def measure(self, *bundles: dict[str, str]) -> Any:
        return self._rig.measure([*map(self._module, bundles)])

    def share(self, bundle: dict[str, str]) -> Any:
        return self._rig.share(self._module(bundle))

    def retime(self, *bundles: dict[str, str]) -> Any:
        return self._rig.retime([*map(self._module, bundles)])

    def _module(self, files: dict[str, str]) -> Module:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        for name, content in files.items():
            (folder / name).write_bytes(base64.b64decode(content))
        [module] = contents.modules(Bundle(folder))
        return module


def serve(folder: Path) -> None:
    worker = Worker(folder)
    while os.read(0, 1):
        method, arguments = json.loads((folder / "request.json").read_bytes())
        try:
            reply = {"result": getattr(worker, method)(*arguments)}
        except Error as error:
            reply = {"error": str(error)}
        (folder / "reply.json").write_text(json.dumps(reply))
        os.write(0, b".")


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # tvm_ffi would spend seconds importing it
    serve(Path(sys.argv[0]).parent)
