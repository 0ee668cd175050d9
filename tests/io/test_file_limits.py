"""Special files, permissions, and files that are built to exhaust time or memory."""

import errno
import json
import os
import socket
import stat
import sys

import numpy as np
import pytest
import safetensors.numpy
from subprocesses import run_script

import polymlp
from polymlp import MLPClassifier, Network
from polymlp.io import container, limits

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="requires POSIX file types and modes"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]


def make_network(seed=0):
    return Network.from_sizes([2, 1], backend="numpy", seed=seed)


def create_socket(path):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)


def create_device(path):
    try:
        os.mknod(path, stat.S_IFCHR | 0o600, os.makedev(0, 0))  # No driver has this number.
    except PermissionError:
        pytest.skip("creating a device node is not permitted")


SPECIAL_FILES = {
    "pipe": os.mkfifo,
    "socket": create_socket,
    "device": create_device,
    "directory": os.mkdir,
}
OPERATIONS = {
    "save": lambda path: make_network().save(path),
    "checkpoint": lambda path: make_network().fit([[0, 1]], [1], epochs=1, checkpoint=path),
    "export": lambda path: polymlp.export_onnx(make_network(), path),
    "load": polymlp.load,
}


@pytest.mark.parametrize("path", ["special", "link"])
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("file_type", SPECIAL_FILES)
def test_special_file_is_rejected_and_unchanged(tmp_path, monkeypatch, file_type, operation, path):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    SPECIAL_FILES[file_type]("special")
    os.symlink("special", "link")
    initial_inodes = {name: os.lstat(name).st_ino for name in os.listdir()}
    with pytest.raises((ValueError, IsADirectoryError), match=f"a {file_type}"):
        OPERATIONS[operation](path)
    assert {name: os.lstat(name).st_ino for name in os.listdir()} == initial_inodes


@pytest.fixture
def path(tmp_path):
    previous_umask = os.umask(0o022)
    yield tmp_path / "model"
    os.umask(previous_umask)


def raise_permission_error(*args, **options):
    raise PermissionError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize(
    ("old_mode", "expected_mode"),
    [(None, 0o644), (0o644, 0o644), (0o600, 0o600), (0o640, 0o600), (0o400, 0o400)],
)
def test_save_without_chmod_grants_no_extra_permissions(path, monkeypatch, old_mode, expected_mode):
    if old_mode:
        path.touch(old_mode)
    monkeypatch.setattr(os, "chmod", raise_permission_error)
    monkeypatch.setattr(os, "fchmod", raise_permission_error)
    make_network().save(path)
    assert stat.S_IMODE(path.stat().st_mode) == expected_mode
    assert polymlp.load(path, "numpy").n_parameters == 3


@pytest.mark.parametrize("can_change_group", [True, False])
def test_group_permissions_are_copied_only_with_group(path, monkeypatch, can_change_group):
    path.touch(0o640)
    default_group = path.stat().st_gid
    try:
        os.chown(path, -1, default_group + 1)
    except OSError:
        pytest.skip("changing a file's group is not permitted")
    if not can_change_group:
        monkeypatch.setattr(os, "fchown", raise_permission_error)
    make_network().save(path)
    expected = (default_group + 1, 0o640) if can_change_group else (default_group, 0o600)
    assert (path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)) == expected


def write_document(path, document, tensors):
    """Write a file with a valid checksum, without the checks of `write_container`."""
    text = document if isinstance(document, str) else json.dumps(document)
    checksum = container.compute_checksum(text, tensors)
    metadata = {"polymlp": "2", "model": text, "sha256": checksum}
    safetensors.numpy.save_file(tensors, path, metadata)


def write_header(path, header, data_size=0, declared_size=None):
    """Write `header`, followed by a hole of `data_size` bytes."""
    path.write_bytes((declared_size or len(header)).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + data_size)


def write_sparse_tensor(path, size):
    tensor = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    header = json.dumps({"__metadata__": {"polymlp": "2"}, "W": tensor})
    write_header(path, header.encode(), size)


TENSOR = {"kind": "tensor", "name": "W"}
WIDE_STRINGS = {"kind": "strings", "items": ["x" * 5000] + [""] * 5000}
RANDOM_STATE = {"kind": "tuple", "items": ["MT19937", TENSOR, 10**9, 0, 0.0]}
OVERSIZED_DOCUMENTS = [
    ("[" * 10**5 + "]" * 10**5, "nesting depth"),
    ('{"a":' * 500 + "0" + "}" * 500, "nesting depth"),
    ('["\\\\",' + "[" * 500 + "]" * 501, "nesting depth"),
    ("[" + "[]," * 3 * 10**6 + "0]", "lists and objects"),
    ("[" + "0," * 10**7 + "0]", "number of values"),
    ('{"kind": "Network", "seed": ' + "9" * 10**6 + "}", "digits"),
    ({"kind": "strings", "items": ["x" * 10**5] + [""] * 10**5}, "string arrays"),
    ({"kind": "strings", "items": [["x" * 10**5]] + [[""]] * 10**5}, "string arrays"),
    ([WIDE_STRINGS] * 100, "string arrays"),
    ({"kind": "strings", "items": [WIDE_STRINGS, TENSOR]}, "must be strings"),
    ({"kind": "tuple", "items": TENSOR}, "must be a list"),
    ({"kind": "times", "dtype": "U100000000", "counts": TENSOR}, "dtype"),
    ({"kind": "RandomState", "state": RANDOM_STATE}, "RandomState's index"),
]


@pytest.mark.parametrize(
    ("document", "cause"), OVERSIZED_DOCUMENTS, ids=[cause for _, cause in OVERSIZED_DOCUMENTS]
)
def test_oversized_document_is_rejected(path, document, cause):
    write_document(path, document, {"W": np.ones(624, np.uint32)})
    with pytest.raises(ValueError, match=cause):
        polymlp.load(path, "numpy")


def test_empty_tensor_with_huge_shape_is_rejected(path):
    write_document(path, TENSOR, {"W": np.empty((10**12, 0))})
    with pytest.raises(ValueError, match="empty tensors"):
        polymlp.load(path, "numpy")


LOAD_WITH_MEMORY_LIMIT_SCRIPT = """
import resource, sys, polymlp, polymlp.io.serializer
polymlp.get_backend("numpy")
used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**28,) * 2)
for path in sys.argv[1:]:
    try:
        polymlp.load(path, "numpy")
        print("loaded")
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_AS and /proc")
def test_huge_files_are_rejected_under_memory_limit(tmp_path):
    long_shape = b'{"W":{"dtype":"U8","data_offsets":[0,1],"shape":[' + b"1," * 10**7 + b"1]}}"
    shorter_shape = long_shape.replace(b"1,", b"", 8_100_000)  # Within the limit on values.
    metadata_entries = b",".join(b'"%d":""' % index for index in range(1_900_000))
    long_metadata = b'{"__metadata__":{' + metadata_entries + b"}}"
    cases = [
        (lambda path: write_sparse_tensor(path, 2**40), "too large"),
        (lambda path: write_sparse_tensor(path, 200 * 10**6), "too large"),
        (lambda path: write_header(path, b"{", 2**40, declared_size=2**39), "header's size"),
        (lambda path: write_header(path, b"{", 10**8, declared_size=10**8), "too large"),
        (lambda path: write_header(path, long_shape, 1), "number of values"),
        (lambda path: write_header(path, long_metadata), "too large"),
        (lambda path: write_header(path, shorter_shape, 1), "too large"),
        (lambda path: write_header(path, b'{"a":' * 10**6), "nesting depth"),
        (lambda path: make_network().save(path), "loaded"),
    ]
    paths = [tmp_path / str(index) for index in range(len(cases))]
    for path, (write_file, _) in zip(paths, cases):
        write_file(path)
    result = run_script(LOAD_WITH_MEMORY_LIMIT_SCRIPT, *paths, timeout=120)
    for path in paths:
        path.unlink()
    assert result.returncode == 0, result.stderr
    for message, (_, expected) in zip(result.stdout.splitlines(), cases, strict=True):
        assert expected in message


def fit_classifier(labels):
    model = MLPClassifier((2,), max_iter=1, backend="numpy")
    return model.fit(np.arange(4.0)[:, None], labels * 2)


def test_punctuation_in_labels_does_not_count_as_structure(path):
    labels = ["[{" * 500 + "\\", '\\"' + "[" * 500]
    fit_classifier(labels).save(path)
    assert polymlp.load(path, "numpy").classes_.tolist() == labels


def test_large_seed_round_trips(path):
    network = make_network(seed=2**4096)
    network.save(path)
    assert polymlp.load(path, "numpy").predict([[1, 2]]) == network.predict([[1, 2]])


@pytest.mark.parametrize(
    "limit_name",
    [name for name in vars(limits) if name.startswith("MAX_") and "EMPTY" not in name],
)
def test_save_rejects_model_over_limit(path, monkeypatch, limit_name):
    path.write_bytes(b"earlier model")
    monkeypatch.setattr(limits, limit_name, 1)
    with pytest.raises(ValueError, match=r"cannot be saved.*the limit is 1"):
        fit_classifier(["no", "yes"]).save(path)
    assert path.read_bytes() == b"earlier model"
