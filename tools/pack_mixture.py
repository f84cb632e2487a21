"""Turn the two parts of the paper's mixture that are not published as WebDataset shards into shards.

    python tools/pack_mixture.py dalle3 dalle-3-dataset/ data/dalle3/
    python tools/pack_mixture.py sharegpt4o ShareGPT-4o-Image/ data/sharegpt4o/

Images keep their bytes. Any Parquet files with the columns `image` and `caption` will do for `dalle3`.
"""

import io
import json
import posixpath
import tarfile
from collections.abc import Iterator
from itertools import chain, count, islice
from pathlib import Path

import typer

from priming.core.storage import atomic
from priming.t2i.text import TextSettings, Tokeniser

SHARD = 5000
app = typer.Typer()


def write_shards(pairs: Iterator[tuple[bytes, str]], out: Path) -> None:
    if any(out.glob("*.tar")):
        raise SystemExit(f"{out} already has shards. Nothing was changed.")
    numbers = count()
    for shard, first in enumerate(pairs):
        with atomic(out / f"{shard:05d}.tar") as temporary, tarfile.open(temporary, "w") as tar:
            for image, caption in chain([first], islice(pairs, SHARD - 1)):
                key, suffix = next(numbers), "png" if image.startswith(b"\x89PNG") else "jpg"
                for end, content in {suffix: image, "txt": caption.encode()}.items():
                    info = tarfile.TarInfo(f"{key:08d}.{end}")
                    info.size = len(content)
                    tar.addfile(info, io.BytesIO(content))
    if not (total := next(numbers)):
        raise SystemExit("No image with a caption was found.")
    print(f"Wrote {total:,} pairs to {out}")


@app.command()
def dalle3(source: Path, out: Path) -> None:
    from pyarrow import parquet

    def pairs() -> Iterator[tuple[bytes, str]]:
        for file in sorted(source.rglob("*.parquet")):
            for batch in parquet.ParquetFile(file).iter_batches(32):
                for row in batch.to_pylist():
                    caption = row.get("caption") or row.get("synthetic_caption")
                    if caption and (image := (row["image"] or {}).get("bytes")):
                        yield image, caption

    write_shards(pairs(), out)


@app.command()
def sharegpt4o(source: Path, out: Path, text: str = "google/flan-t5-large") -> None:
    """As in the paper, prompts of over 256 tokens are left out."""
    rows, tokenise = (
        json.loads((source / "text_to_image.json").read_bytes()),
        Tokeniser(TextSettings(name=text)),
    )
    captions = {posixpath.normpath(row["output_image"]): row["input_prompt"] for row in rows}

    def pairs() -> Iterator[tuple[bytes, str]]:
        for file in sorted(source.glob("text_to_image_part_*.tar")):
            with tarfile.open(file) as tar:
                for member in tar:
                    caption = captions.get(posixpath.normpath(member.name))
                    if caption and member.isreg() and len(tokenise.whole([caption])[0]) <= 256:
                        yield tar.extractfile(member).read(), caption

    write_shards(pairs(), out)


if __name__ == "__main__":
    app()
