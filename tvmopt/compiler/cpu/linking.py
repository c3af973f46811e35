"""Links the static C library into what a platform's programs load: a DLL, or a WebAssembly module."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ...runtime.files import scratch_folder
from ..targets import Target
from ..targets.toolchain import Toolchain

_PROTOTYPE = re.compile(r"(?m)^(?!static|typedef)\w[\w ]*[ *](\w+)\(")
_WASM_STACK = 1 << 18


def declared(header: str) -> list[str]:
    return _PROTOTYPE.findall(header)


def _dll(toolchain: Toolchain, archive: Path, exports: Sequence[str], path: Path) -> None:
    listing = path.with_suffix(".def")
    listing.write_text("\n".join(["EXPORTS", *exports, ""]))
    toolchain.run(
        "-shared", "-s", listing, archive, "-o", path, f"-Wl,--out-implib,{path.with_suffix('.lib')}"
    )


def _wasm(toolchain: Toolchain, archive: Path, exports: Sequence[str], path: Path) -> None:
    """With no libc, which zig would take half a minute to build. The ES module stands in for it."""
    layout = ["--no-entry", "--stack-first", f"-zstack-size={_WASM_STACK}", "--export=__heap_base"]
    named = [f"--export={name}" for name in exports]
    toolchain.tool("wasm-ld", *layout, *named, "--import-undefined", "--strip-all", archive, "-o", path)


_LINKERS: dict[str, Callable[[Toolchain, Path, Sequence[str], Path], None]] = {".dll": _dll, ".wasm": _wasm}


def link(archive: bytes, header: str, target: Target, stem: str) -> dict[str, bytes]:
    """The files of the platform's `linked`, by name. They export the functions that the header declares."""
    if not target.platform.linked:
        return {}
    with scratch_folder() as folder:
        paths = [folder / (stem + suffix) for suffix in target.platform.linked]
        (source := folder / "library.a").write_bytes(archive)
        _LINKERS[paths[0].suffix](Toolchain.find(target), source, declared(header), paths[0])
        return {path.name: path.read_bytes() for path in paths}
