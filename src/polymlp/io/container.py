"""The safetensors container: a JSON document, tensors, a format version and a checksum."""

import hashlib
import json
from typing import Any

import numpy as np
import safetensors.numpy

from polymlp.filesystem import stat_regular_file, write_atomically
from polymlp.io import limits
from polymlp.types import Array, FilePath

FORMAT_VERSION = 2
_LENGTH_BYTES = 8  # A file starts with the header's length, followed by the header as JSON.
_MAX_VERSION_DIGITS = 9  # Further digits are not parsed.
# safetensors has one exception type, so only its message identifies a truncated file.
_TRUNCATION_PHRASES = ("too small", "length", "not fully covered")


def write_container(path: FilePath, document: Any, tensors: dict[str, Array]) -> None:
    """Write the JSON-serializable `document` and the NumPy `tensors` to `path`, atomically."""
    text = json.dumps(document)
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    checksum = compute_checksum(text, tensors)
    metadata = {"polymlp": str(FORMAT_VERSION), "model": text, "sha256": checksum}
    try:
        # The checks of `read_container`, so that every file that is written can be loaded.
        limits.parse_document(text)
        limits.check_tensor_shapes(tensor.shape for tensor in tensors.values())
        content = safetensors.numpy.save(tensors, metadata)
        header_size = int.from_bytes(content[:_LENGTH_BYTES], "little")
        limits.check_header(content[_LENGTH_BYTES : _LENGTH_BYTES + header_size])
    except (limits.LimitError, safetensors.SafetensorError) as error:
        raise ValueError(f"the model cannot be saved to {path}: {error}") from None
    write_atomically(path, content)


def read_container(path: FilePath) -> tuple[Any, dict[str, Array], int]:
    """Return the JSON document, the tensors and the format version of the file at `path`."""
    try:
        _check_file(path)
        metadata, tensors = _read_safetensors(path)
        text = metadata.get("model", "")
        if metadata.get("sha256") != compute_checksum(text, tensors):
            raise ValueError(f"{path} has been altered or corrupted: its checksum does not match")
        return limits.parse_document(text), tensors, int(metadata["polymlp"])
    except (limits.LimitError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} has been altered or corrupted: {error}") from None


def _check_file(path: FilePath) -> None:
    """Check the type and sizes first: safetensors aborts the process if an allocation fails."""
    file_size = stat_regular_file(path).st_size  # Before `open`, which blocks on a pipe.
    with open(path, "rb") as file:
        header_size = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        first_byte = file.peek(1)[:1]
        if not first_byte:
            raise ValueError(f"{path} is truncated: it has only {file_size} bytes")
        if first_byte != b"{":
            raise ValueError(f"{path} is not a polymlp model: it is not a safetensors file")
        limits.check_header_size(header_size)
        header = file.read(header_size)
    parsing_bytes = limits.check_header(header)
    # safetensors maps the file, parses the header, and copies the tensors.
    limits.check_memory(file_size + parsing_bytes, mapped_bytes=file_size)


def _read_safetensors(path: FilePath) -> tuple[dict[str, str], dict[str, Array]]:
    try:
        # It checks every size in the header against the file's before it allocates anything.
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _require_version(path, metadata)
            names = file.keys()
            limits.check_tensor_shapes(file.get_slice(name).get_shape() for name in names)
            return metadata, {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        is_truncated = any(phrase in str(error) for phrase in _TRUNCATION_PHRASES)
        condition = "truncated" if is_truncated else "corrupt"
        raise ValueError(f"{path} is {condition}: {error}") from None


def _require_version(path: FilePath, metadata: dict[str, str]) -> None:
    version = metadata.get("polymlp", "")
    leading_digits = version[:_MAX_VERSION_DIGITS]
    if version.isdecimal() and int(leading_digits) > FORMAT_VERSION:
        raise ValueError(
            f"{path} is from a newer polymlp: it has format {leading_digits}, and this release "
            f"reads up to {FORMAT_VERSION}. Upgrade polymlp"
        )
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(f"{path} is a safetensors file, but not a polymlp model")


def compute_checksum(text: str, tensors: dict[str, Array]) -> str:
    """Return the SHA-256 digest of the JSON `text` and the C-contiguous `tensors`."""
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype.name} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(np.uint8))
    return digest.hexdigest()
