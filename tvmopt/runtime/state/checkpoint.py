"""A state dict as a safetensors file. Arrays are named "<position>.<state>"; the rest is JSON metadata."""

import json
import numbers
import zlib
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ..errors import FileError, FormatError
from ..files import check_format, replacing, reported

FORMAT = 1


def _stored_key(key: Hashable) -> int | str:
    if isinstance(key, numbers.Integral):
        return int(key)
    return key if isinstance(key, str) else repr(key)


def _checksum(description: str, arrays: Mapping[str, np.ndarray]) -> str:
    total = zlib.crc32(description.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def save(state_dict: Mapping[str, Any], path: Path) -> None:
    arrays: dict[str, np.ndarray] = {}
    entries = []
    for position, (key, entry) in enumerate(state_dict["state"].items()):
        arrays |= {
            f"{position}.{name}": value for name, value in entry.items() if isinstance(value, np.ndarray)
        }
        scalars = {name: value for name, value in entry.items() if not isinstance(value, np.ndarray)}
        entries.append([_stored_key(key), scalars])
    description = json.dumps({**state_dict, "state": entries})
    with replacing(path) as temporary:
        temporary.touch()
        usual_mode = temporary.stat().st_mode  # safetensors would let only the owner read the file
        try:
            safetensors.numpy.save_file(
                arrays, temporary, {"tvmopt": description, "crc32": _checksum(description, arrays)}
            )
        except safetensors.SafetensorError as error:
            raise FileError(f"cannot write {path}: {error}") from error
        temporary.chmod(usual_mode)


def load(path: Path, keys: Iterable[Hashable]) -> dict[str, Any]:
    """The state dict, with the caller's own `keys` in place of their stored forms."""
    own = {_stored_key(key): key for key in keys}
    with reported("read the checkpoint", path):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                if "tvmopt" not in metadata:
                    raise FormatError(f"{path} is a safetensors file, but not a tvmopt checkpoint")
                content = json.loads(metadata["tvmopt"])
                check_format(content.get("format"), FORMAT, f"the checkpoint {path}")
                arrays = {name: file.get_tensor(name) for name in file.keys()}
        except FormatError:
            raise
        except (safetensors.SafetensorError, ValueError, TypeError, AttributeError) as error:
            raise FormatError(f"the checkpoint {path} is damaged: {error}") from error
    if metadata.get("crc32") != _checksum(metadata["tvmopt"], arrays):
        raise FormatError(f"the checkpoint {path} is damaged: its checksum does not match")
    for stored_name, array in arrays.items():
        position, _, name = stored_name.partition(".")
        content["state"][int(position)][1][name] = array
    return {**content, "state": {own.get(key, key): entry for key, entry in content["state"]}}
