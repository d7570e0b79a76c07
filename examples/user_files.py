"""A user's own embeddings and texts. An unusable file raises a ValueError that says why."""

import unicodedata
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


def read_vectors(path: Path) -> Tensor:
    """The directions of the rows of a .npy file."""
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
            has_more = bool(file.read(1))
    except ValueError as error:
        raise ValueError(
            f"{path} is not a whole .npy file of numbers ({error}). Archives, pickles and text are "
            "not read: save one array with numpy.save(path, numpy.stack(vectors))."
        ) from None
    if has_more:
        raise ValueError(f"{path} goes on after its first array. Save all rows as one array.")
    if array.dtype.kind not in "fi":  # Unsigned embeddings are shifted, or are packed bits.
        raise ValueError(f"{path} must hold floats or signed integers, not {array.dtype}")
    if array.squeeze().ndim != 2 or min(array.squeeze().shape) < 2:
        raise ValueError(
            f"{path} must have shape (n, d), with one vector a row and both sizes at least 2, but "
            f"has shape {array.shape}"
        )
    dtype = np.float64 if array.dtype.kind == "f" and array.itemsize > 4 else np.float32
    vectors = torch.from_numpy(np.ascontiguousarray(array.squeeze(), dtype))
    lengths = vectors.norm(dim=-1, keepdim=True)
    for bad, fault in (~lengths.isfinite(), "holds NaN or infinity"), (lengths == 0, "is zero"):
        if bad.any():
            row = int(bad.nonzero()[0, 0])
            raise ValueError(f"row {row} of {path} (counting from 0) {fault}: it has no direction")
    return vectors.div_(lengths)


def read_texts(path: Path, count: int | None = None) -> list[str]:
    """One text a line. Blank lines are skipped, unless it takes them to reach `count` texts."""
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None
    if "\0" in content:
        raise ValueError(f"{path} holds NUL characters, as UTF-16 does. Save it as UTF-8.")
    content = unicodedata.normalize("NFC", content)  # A separate accent would split its word.
    # Not `splitlines`, which also breaks at form feeds and other characters within a text.
    lines = [line.strip() for line in content.removesuffix("\n").split("\n")]
    texts = lines if len(lines) == count else [line for line in lines if line]
    if count is not None and len(texts) != count:
        raise ValueError(
            f"{path} has {len(texts)} lines of text for {count} vectors. It needs one line for "
            "each, in the same order, with no header and no line break within a text."
        )
    if not texts:
        raise ValueError(f"{path} holds no text")
    return texts


def printable(text: str) -> str:
    """The text, with escapes for the control characters that a terminal would act on."""
    controls = *range(0x20), *range(0x7F, 0xA0)
    return text.translate({code: f"\\x{code:02x}" for code in controls if code != ord("\t")})
