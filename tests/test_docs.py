"""The manual's examples and the training scripts run."""

import re
import subprocess
import sys

import pytest

from bench.harness import SCRIPTS
from helpers import script, write

ROOT = SCRIPTS.parent


@pytest.fixture(scope="module")
def folder(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    write(corpus.manifest, folder / "out")
    write(corpus.listing(folder / "val.txt", corpus.rows[:40]), folder / "out", root=corpus.root, split="val")
    return folder


@pytest.mark.slow
def test_the_examples_run(folder):
    pages = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/readers.md"}, reverse=True)]
    blocks = [block for page in pages for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)]
    assert len(blocks) >= 8
    assert "Epoch 2/2" in script(folder, "\n".join(blocks), cwd=folder).stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["train_crnn.py", "train_torch.py"])
def test_the_training_scripts_learn(folder, name):
    done = subprocess.run(
        [sys.executable, SCRIPTS / name, folder / "out", "--epochs", "3"], capture_output=True, text=True
    )
    assert "of 40 held-out words" in done.stdout, done.stderr
    losses = [float(loss) for loss in re.findall(r" loss:? ([0-9.]+)", done.stdout)]
    assert losses[2] < losses[0]
