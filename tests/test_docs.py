"""The manual's examples and the training scripts run."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from bench.harness import SCRIPTS
from helpers import lay, pixels, script, write

ROOT = SCRIPTS.parent


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


RECIPES = dict(
    zip(
        ["keras", "lightning", "masks", "transformers", "jax", "one rank"],
        examples(ROOT / "docs/trainers.md"),
        strict=True,
    )
)


@pytest.fixture(scope="module")
def folder(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    write(corpus.manifest, folder / "out")
    write(corpus.listing(folder / "val.txt", corpus.rows[:40]), folder / "out", root=corpus.root, split="val")
    write(corpus.listing(folder / "more.txt", corpus.rows[40:90]), folder / "synthetic", root=corpus.root)
    classes = [(path, f"kind{len(label) % 3}") for path, label in corpus.rows]
    write(
        corpus.listing(folder / "c.txt", classes),
        folder / "classes",
        root=corpus.root,
        labels="class",
        holdout="val=20%",
    )
    files = {f"i/{at}.jpg": pixels(at, 20 + at, 60 - at) for at in range(30)}
    files |= {f"m/{at}.png": np.uint8(pixels(at, 20 + at, 60 - at) // 50) for at in range(30)}
    lay(folder, files | {"pairs.txt": "".join(f"i/{at}.jpg m/{at}.png\n" for at in range(30))})
    write(folder / "pairs.txt", folder / "masks", holdout="val=30%")
    words = [f"{path},w,{at % 20:03},en,0.5\n" for at, (path, _) in enumerate(corpus.rows[:60])]
    lay(folder, {"words.csv": "".join(["file,text,writer,language,score\n", *words])})
    write(folder / "words.csv", folder / "words", root=corpus.root, keep_columns="writer,language:class,score")
    return folder


@pytest.mark.slow
def test_the_examples_run(folder):
    pages = [
        ROOT / "README.md",
        *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/readers.md", ROOT / "docs/trainers.md"}, reverse=True),
    ]
    blocks = [block for page in pages for block in examples(page)]
    assert len(blocks) >= 8
    assert "Epoch 2/2" in script(folder, "\n".join(blocks), cwd=folder).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "shown"),
    [
        ("keras", "val_loss"),
        ("lightning", "`max_epochs=2` reached"),
        ("masks", "of the pixels are right"),
        ("transformers", "eval_loss"),
        ("jax", "loss "),
        ("one rank", "40\n"),
    ],
)
def test_each_recipe_runs_by_itself(folder, recipe, shown):
    done = script(folder, RECIPES[recipe], cwd=folder, env=os.environ | {"KERAS_BACKEND": "jax", "HF_HUB_OFFLINE": "1"})
    assert shown in done.stdout + done.stderr
    assert not re.search(r"\bnan\b", done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["train_crnn.py", "train_torch.py"])
def test_the_training_scripts_learn(folder, name):
    done = subprocess.run(
        [sys.executable, SCRIPTS / name, folder / "out", "--epochs", "3"], capture_output=True, text=True
    )
    assert "of 40 held-out words" in done.stdout, done.stderr
    losses = [float(loss) for loss in re.findall(r" loss:? ([0-9.]+)", done.stdout)]
    assert losses[2] < losses[0]
