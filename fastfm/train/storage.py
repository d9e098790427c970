"""The model file: safetensors, with JSON and a checksum in its metadata. docs/formats.md defines it."""

import hashlib
import json
import os
import shutil
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

CLASSIFIER, REGRESSOR = "fastfm.CTRClassifier", "fastfm.FMRegressor"  # the formats
VERSION = 2


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    crc = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        little = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        heading = f"{name} {little.dtype.str} {','.join(map(str, array.shape))}"
        crc = zlib.crc32(little.data, zlib.crc32(heading.encode(), crc))
    return f"{crc:08x}"


def write(
    path: str | os.PathLike, kind: str, description: dict[str, Any], arrays: dict[str, np.ndarray]
) -> None:
    """Replace `path` whole, or leave it as it was."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {target.parent}")
    text = json.dumps(description, allow_nan=False)
    metadata = {"format": kind, "version": str(VERSION), "json": text, "crc32": _checksum(text, arrays)}
    prefix = f".fastfm-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}"  # names can be long
    draft = target.with_name(f"{prefix}-{uuid.uuid4().hex}.tmp")
    earlier = list(target.parent.glob(f"{prefix}-*.tmp"))  # of saves that were killed, or are still running
    try:
        # Not safetensors' `save_file`, which has a temporary file of its own that no later save could find.
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(save(arrays, metadata))
            file.flush()
            os.fsync(file)
        draft.replace(target)
    except FileNotFoundError:
        if not target.exists():  # otherwise a save that began later has finished, and removed this draft
            raise
    finally:
        draft.unlink(missing_ok=True)
    for other in earlier:
        with suppress(OSError):  # such as another user's, in a shared folder
            other.unlink()


def read(path: str | os.PathLike, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    try:
        # safetensors' own errors for a folder or an unreadable file name neither the path nor the cause.
        with open(path, "rb"), safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _check_format(path, kind, metadata)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file: {error}") from error
    if metadata.get("crc32") != _checksum(metadata.get("json", ""), arrays):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    return json.loads(metadata["json"]), arrays


def _check_format(path: str | os.PathLike, kind: str, metadata: dict[str, str]) -> None:
    version, found = metadata.get("version", ""), metadata.get("format")
    if found not in (CLASSIFIER, REGRESSOR) or not version.isdecimal():
        raise ValueError(f"{path} is damaged, or was not written by {kind.removeprefix('fastfm.')}.save")
    if found != kind:
        name = found.removeprefix("fastfm.")
        raise ValueError(f"{path} was written by {name}.save: read it with {name}.load")
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has the newer format {version}, and this fastfm reads up to {VERSION}: upgrade fastfm"
        )
