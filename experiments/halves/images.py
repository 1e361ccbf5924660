"""CIFAR-10 (Krizhevsky, Nair and Hinton), in the paper's split."""

import hashlib
import io
import tarfile
import urllib.request
from pathlib import Path

import numpy as np

ARCHIVE = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
MD5 = "c32a1d4ab5d03f1284b67883e8d87530"
ROWS = 12_288


def load(folder):
    """(images, labels) for training, candidates and test.

    `folder` holds train.npz, candidates.npz and test.npz, or else gets the official archive.
    """
    folder = Path(folder)
    if (folder / "train.npz").exists():
        files = (np.load(folder / f"{name}.npz") for name in ("train", "candidates", "test"))
        return [(file["images"], file["labels"]) for file in files]
    path = folder / ARCHIVE.rpartition("/")[2]
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        print(f"Downloading {ARCHIVE}", flush=True)
        Path(urllib.request.urlretrieve(ARCHIVE, path.with_suffix(".part"))[0]).rename(path)
    content = path.read_bytes()
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != MD5:
        raise SystemExit(f"{path} is not the official archive. Delete it and run again.")
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:

        def records(*names):
            files = (archive.extractfile(f"cifar-10-batches-bin/{name}.bin") for name in names)
            return np.frombuffer(b"".join(file.read() for file in files), np.uint8).reshape(
                -1, 3073
            )

        training = records("data_batch_1", "data_batch_2", "data_batch_3")
        split = training[:ROWS], training[ROWS : 2 * ROWS], records("test_batch")
    return [
        (part[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), part[:, 0]) for part in split
    ]
