"""The examples on embeddings run, and read files as users save them."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import torch_vmf as tv

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXTS = [f"{topic} {number}" for topic in ("café", "tea", "milk") for number in range(8)]
LINES = "\n".join(TEXTS) + "\n"


@pytest.mark.slow
def test_short_modes(tmp_path):
    """In one process, because importing the model's libraries takes most of the time."""
    script = """
import cluster_embeddings, cosine_similarity
cluster_embeddings.main(["--limit", "90", "--max-clusters", "3"])
cosine_similarity.main(["--limit", "60", "--rate", "0.01"])
"""
    paths = os.pathsep.join([str(EXAMPLES), str(EXAMPLES.parent)])
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": paths}, "text": True}
    output = subprocess.check_output([sys.executable, "-c", script], **options)
    assert sum(map(int, re.findall(r"Cluster \d+: size (\d+)", output))) == 90
    assert f"cosine of {2 * stats.beta.isf(0.01, 191.5, 191.5) - 1:.3f} at the rate" in output
    assert float(re.search(r"([\d.]+) times that", output)[1]) > 5
    for name in ("bic.png", "cosines.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def vectors():
    return (
        tv.VonMisesFisher(torch.eye(32)[:3], 300.0)
        .sample((8,))
        .transpose(0, 1)
        .flatten(0, 1)
        .numpy()
    )


@pytest.fixture
def cluster(vectors, tmp_path, monkeypatch, capsys):
    """Runs the example on an array, or on what a function saves, and returns what it prints."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    example = importlib.import_module("cluster_embeddings")
    fit = tv.VonMisesFisherMixture.fit
    monkeypatch.setattr(tv.VonMisesFisherMixture, "fit", lambda *a, **k: fit(*a, restarts=1, **k))
    monkeypatch.setattr(example, "save_plot", lambda *_: None)

    def run(array=vectors, texts=None, save=np.save):
        with open("x.npy", "wb") as file:
            save(file, array)
        Path("texts.txt").write_bytes(texts or LINES.encode())
        example.main(["x.npy", "--texts", "texts.txt"])
        return capsys.readouterr().out

    return run


def groups(output):
    """The topics of the texts that each cluster shows."""
    return sorted(re.findall(r"\n  (\w+)", part) for part in output.split("\nCluster ")[1:])


def test_arrays_as_users_save_them(cluster, vectors):
    clean = cluster()
    assert groups(clean) == [["café"] * 3, ["milk"] * 3, ["tea"] * 3]
    scales = 2.0 ** np.arange(24, dtype=np.float32)[:, None]
    for same in (
        vectors.astype(">f4"),
        np.asfortranarray(vectors),
        vectors[:, None],
        vectors * scales,
    ):
        assert cluster(same) == clean
    for rounded in (vectors.astype("f2"), vectors.astype("f8"), (127 * vectors).astype("i1")):
        assert groups(cluster(rounded)) == groups(clean)


def test_texts_as_users_save_them(cluster):
    clean = cluster()
    for text in ("\ufeff" + LINES, LINES.rstrip(), LINES.replace("é", "e\u0301"), f"\n{LINES}\n\n"):
        assert cluster(texts=text.encode()) == clean
    for ending in ("\r\n", "\r", " \n\n"):
        assert cluster(texts=LINES.replace("\n", ending).encode()) == clean


def test_tf_idf_needs_no_model(cluster, capsys, monkeypatch):
    example, rng = sys.modules["cluster_embeddings"], np.random.default_rng(0)
    monkeypatch.delattr(example, "embed")
    topics = ["café", "tea", "milk"] * 30
    texts = [" ".join([t, *(f"{t}{word}" for word in rng.integers(6, size=9))]) for t in topics]
    Path("texts.txt").write_text("\n".join([*texts, "the only one"]), encoding="utf-8")
    example.main(["--tfidf", "--texts", "texts.txt", "--max-clusters", "3"])
    output = capsys.readouterr().out
    assert groups(output) == [["café"] * 3, ["milk"] * 3, ["tea"] * 3]
    assert "Left out 1 texts" in output and "held-out likelihood: 3" in output
    example.main(["--tfidf", "--texts", "texts.txt", "--max-clusters", "1", "--clusters", "2"])
    assert len(groups(capsys.readouterr().out)) == 2
    Path("texts.txt").write_text("one text\nand another", encoding="utf-8")
    with pytest.raises(SystemExit, match="share no words"):
        example.main(["--tfidf", "--texts", "texts.txt"])


def test_text_stays_text(cluster):
    output = cluster(texts=LINES.replace("tea", "\x1b[2J $a$ {0} \x0c\u2028 b").encode())
    assert output.count("\\x1b[2J $a$ {0} \\x0c\u2028 b") == 3


def test_an_empty_text_keeps_its_row(cluster):
    output = cluster(texts=re.sub(r"tea \d", "", LINES).encode())
    assert groups(output) == [[], ["café"] * 3, ["milk"] * 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"save": np.savez}, "numpy.save"),
        (lambda x: {"save": np.savetxt}, "numpy.save"),
        (lambda x: {"save": lambda file, x: torch.save(x, file)}, "numpy.save"),
        (lambda x: {"save": lambda file, x: None}, "not a whole .npy"),
        (lambda x: {"save": lambda file, x: (np.save(file, x), file.truncate(999))}, "not a whole"),
        (lambda x: {"save": lambda file, x: (np.save(file, x), np.save(file, x))}, "first array"),
        (lambda x: {"array": x.astype(object)}, "Object arrays"),
        (lambda x: {"array": x.astype(str)}, "floats or signed integers"),
        (lambda x: {"array": np.packbits(x > 0, -1)}, "not uint8"),
        (lambda x: {"array": x[0]}, r"shape \(32,\)"),
        (lambda x: {"array": x[:0]}, r"shape \(0, 32\)"),
        (lambda x: {"array": x.reshape(24, 2, 16)}, "one vector a row"),
        (lambda x: {"array": np.insert(x, 5, np.nan, 0)}, "row 5 .* NaN"),
        (lambda x: {"array": np.insert(x, 7, 0, 0)}, "row 7 .* zero"),
        (lambda x: {"array": np.ones_like(x)}, "identical"),
        (lambda x: {"texts": f"header\n{LINES}".encode()}, "25 lines of text for 24 vectors"),
        (lambda x: {"texts": LINES.encode("cp1252")}, "as UTF-8"),
        (lambda x: {"texts": LINES.encode("utf-16")}, "as UTF-8"),
        (lambda x: {"texts": ("a\n" * 24).encode("utf-16-le")}, "as UTF-8"),
    ],
)
def test_an_unusable_file_is_explained(cluster, vectors, change, message):
    with pytest.raises(SystemExit, match=message):
        cluster(**change(vectors))
