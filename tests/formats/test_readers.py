"""The manual's lines for other tools give every sample and label. SHARDKIT_READERS is a Python with the heavy ones."""

import io
import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import shardkit
from bench.harness import SCRIPTS
from helpers import write

EXAMPLES = dict(re.findall(r"### (.*)\n\n```python\n((?s:.*?))```", (SCRIPTS.parent / "docs/readers.md").read_text()))
WITH_COLUMNS = [name for name in EXAMPLES if name.endswith("with columns")]
DUMP = """
import numpy, pickle, sys
plain = lambda value: value if isinstance(value, str | int | float) else numpy.array(value)
pickle.dump([list(map(plain, sample)) for sample in samples], open(sys.argv[1], "wb"))
"""


@pytest.fixture(scope="module")
def folder(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("readers")
    manifest = corpus.listing(
        folder / "m.txt", [(path, f"{row} {label}") for row, (path, label) in enumerate(corpus.rows)]
    )
    for name, format in ("out", "tfrecord"), ("tars", "webdataset"):
        write(manifest, folder / name, root=corpus.root, format=format, shard_size=70)
        write(
            corpus.listing(folder / "val.txt", [("d0/0.jpg", "val"), ("gone.jpg", "x")]),
            folder / name,
            root=corpus.root,
            format=format,
            split="val",
        )
        shardkit.index(folder / name)
    return folder


def samples_of(reader, folder, tmp_path):
    python = os.environ.get("SHARDKIT_READERS") if reader.startswith(("DALI", "Hugging")) else sys.executable
    if not python:
        pytest.skip("scripts/test_readers.sh runs this")
    (tmp_path / "example.py").write_text(EXAMPLES[reader] + DUMP)
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    subprocess.run([python, tmp_path / "example.py", tmp_path / "samples"], cwd=folder, env=offline, check=True)
    return pickle.loads((tmp_path / "samples").read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("reader", WITH_COLUMNS)
def test_every_column_is_right(corpus, tmp_path, reader):
    values = [(f"{row:03}", 2**62 + row, row / 10 if row > 6 else row) for row in range(20)]
    rows = [
        (path, "\t".join(map(str, ["a", *own, corpus.rows[-1][0]])))
        for (path, _), own in zip(corpus.rows, values, strict=False)
    ]
    manifest = corpus.listing(tmp_path / "m.txt", [("file", "text\twriter\tpage\tscore\tpair"), *rows])
    for name, format in ("out", "tfrecord"), ("tars", "webdataset"):
        write(manifest, tmp_path / name, root=corpus.root, format=format, shuffle=False, keep_columns="all,pair:image")
    samples = samples_of(reader, tmp_path, tmp_path)
    assert [tuple(sample[:3]) for sample in samples] == values
    assert np.abs(samples[0][3] - shardkit.preprocess(corpus.image(-1), channels=3).astype(int)).mean() < 1


@pytest.mark.slow
@pytest.mark.parametrize("reader", [name for name in EXAMPLES if name not in WITH_COLUMNS])
def test_every_sample_and_label_is_right(corpus, folder, tmp_path, reader):
    samples = sorted(samples_of(reader, folder, tmp_path), key=lambda sample: int(sample[1].split()[0]))
    assert [text for _, text in samples] == [f"{row} {label}" for row, (_, label) in enumerate(corpus.rows)]
    for row, (image, _) in enumerate(samples):
        expected = np.asarray(Image.open(io.BytesIO(corpus.image(row))).convert("RGB"), int)
        # Decoders differ in their DCT, and in how they spread chroma.
        assert np.abs(image - expected).mean() < (6 if row % 5 == 1 else 1), row
