"""`shardkit preview`: a dataset on one page of HTML, which loads nothing and runs nothing."""

import base64
import html
import json
import math
import os
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from shardkit.dataset.index import Index, load_index
from shardkit.errors import Fault, UsageError
from shardkit.images import pixels
from shardkit.images.common import FORMAT_NAMES, JPEG, PNG
from shardkit.opening import Dataset, Sample
from shardkit.redaction import redact_within
from shardkit.runtime.arrays import Array, scattered
from shardkit.runtime.display import counted, human_size, printable
from shardkit.runtime.validation import whole_number
from shardkit.schema.field import Field, OverlayField, PictureField
from shardkit.storage import Location, StorageOptions, Store, connect, connect_parent
from shardkit.tools.info import SplitInfo, Spread, describe

_MAX_SAMPLES, _MAX_PIXELS, _MAX_SIDE, _MAX_TEXT, _REJECTS, _RARE = 2000, 100_000, 4000, 500, 50, 40
_MAX_VALUE = 60  # characters of a column
_HEAD = """<!DOCTYPE html><html lang="en"><meta charset="utf-8"><meta name="generator" content="shardkit">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width"><style>
body { font: 14px/1.4 system-ui, sans-serif; margin: 24px; color: #1c2330; background: #f5f6f8 }
h1 { font-size: 20px; margin: 0; overflow-wrap: anywhere } h2 { font-size: 17px; margin: 20px 0 0 }
h3 { font-size: 13px; margin: 14px 0 6px; color: #566072 } p { margin: 2px 0 } small { color: #566072 }
.row { display: flex; flex-wrap: wrap; gap: 8px; align-items: flex-start } .wide { column-gap: 28px }
figure { margin: 0; padding: 8px; background: white; border: 1px solid #d9dde4; border-radius: 4px; max-width: 100% }
img { display: block; max-width: 100%; margin-bottom: 4px } figure small { display: block; font-size: 11px }
bdi { white-space: pre-wrap; overflow-wrap: anywhere } .label { font-size: 16px; background: #eef2fa }
td { padding: 0 8px 0 0; font-size: 12px } .number { text-align: right } .bar { height: 11px; background: #4472c4 }
</style>"""


def _text(text: object, kind: str = "", most: int = _MAX_TEXT) -> str:
    """Users' text stays text, and its direction does not spill over."""
    shown = printable(str(text)[:most]) + ("…" if len(str(text)) > most else "")
    return f'<bdi class="{kind}">{html.escape(shown)}</bdi>'


def _shrunk(image: Array) -> Array:
    height, width = image.shape[:2]
    scale = min(1, (_MAX_PIXELS / height / width) ** 0.5, _MAX_SIDE / max(height, width))
    small = np.empty((max(1, round(height * scale)), max(1, round(width * scale)), 3), np.uint8)
    pixels.resize_into(image, small)
    return small


def _element(file: bytes, image_format: int) -> str:
    return f'<img alt="" src="data:image/{FORMAT_NAMES[image_format]};base64,{base64.b64encode(file).decode()}">'


def _drawn(image: Array, overlay: OverlayField | None = None, data: bytes = b"") -> tuple[str, str]:
    """Return an `img` element, and the legend of any field that is drawn over the image."""
    small = _shrunk(image)
    shown, legend = overlay.drawn_over(small, data) if overlay else (small, "")
    file, (image_format, *_) = pixels.encode(shown, PNG if small.shape == image.shape else JPEG)
    return _element(file, image_format), legend


def _picture(sample: Sample, label: Field) -> tuple[str, str]:
    """As `_drawn`. A small, plain file is shown as it is stored."""
    image_format, sides = FORMAT_NAMES.index(sample.format), (sample.height, sample.width)
    if isinstance(label, OverlayField):
        return _drawn(sample.array(3), label, sample.mask or b"")
    if image_format in (JPEG, PNG) and math.prod(sides) <= _MAX_PIXELS and max(sides) <= _MAX_SIDE:
        return _element(sample.image, image_format), ""
    return _drawn(sample.array(3))


def _column(sample: Sample, field: Field) -> str:
    value = sample.columns[field.key]
    if value is None:
        shown = "(missing)"
    elif isinstance(field, OverlayField):
        shown = "{1}{0}".format(*_drawn(sample.array(3), field, value))
    elif isinstance(field, PictureField):
        shown, _ = _drawn(field.decode(value, 3))
    else:
        shown = _text(redact_within(str(value)), most=_MAX_VALUE)
    return f"<small>{_text(field.key)}: {shown}</small>"


def _figure(sample: Sample, data: Dataset) -> str:
    schema = data.shards.schema
    picture, legend = _picture(sample, schema.label)
    label = legend or (_text(sample.text, "label") if sample.text else "<small>(empty label)</small>")
    facts = f"{sample.height}x{sample.width}, row {sample.row}"
    title = html.escape(printable(sample.path[:_MAX_TEXT]))
    name = _text(re.split(r"[/\\]", sample.path)[-1][-40:])
    columns = "".join(_column(sample, field) for field in schema.columns.values())
    caption = f"<figcaption>{label}<small>{name}</small><small>{facts}</small>{columns}</figcaption>"
    return f'<figure title="{title}">{picture}{caption}</figure>'


def _figures(title: str, data: Dataset, positions: list[int]) -> str:
    figures = "".join(_figure(data[at], data) for at in positions)
    return f'<section><h3>{title}</h3><div class="row">{figures}</div></section>'


def _histogram(title: str, spread: Spread) -> str:
    row = '<tr><td class="number">{}<td class="number">{:,}<td><div class="bar" style="width: {}px"></div>'
    rows = (row.format(*bar) for bar in spread.bars(160))
    return f"<section><h3>{title}, median {spread.median:,}</h3><table>{''.join(rows)}</table></section>"


def _rejects(store: Store, index: Index, split: str) -> Iterator[str]:
    starts = store.ranges([(run.rejects_path, 0, 1 << 18) for run in index.runs_of(split) if run.rejects_file])
    for start in starts:
        if isinstance(start, bytes):
            for reject in map(json.loads, start.split(b"\n")[:-1]):
                place = f"{reject['manifest'].rpartition('/')[2]}, line {reject['line']}"
                yield f"<tr><td>{_text(place)}<td>{_text(reject['path'])}<td>{_text(reject['detail'])}"


def _split(store: Store, index: Index, name: str, own: SplitInfo, count: int, seed: int) -> Iterator[str]:
    data = Dataset(store, index, name)
    yield f"<h2>{_text(name)}</h2><p>{counted(own.count, 'sample')} in {counted(own.shards, f'{own.format} shard')}</p>"
    yield _figures("Samples", data, scattered(0, own.count, count, seed).tolist())
    yield '<div class="row wide">'
    spreads = {"Width": own.width, "Height": own.height, "Label length": own.label_length}
    yield from (_histogram(title, spread) for title, spread in spreads.items() if spread and spread.min < spread.max)
    rare = own.rarest(_RARE)
    listed = " ".join(f"{_text(key, 'label')}&nbsp;<small>{times:,}</small>" for key, times in rare)
    if rare:
        yield f'<section style="max-width: 340px"><h3>The rarest of {len(own.frequencies):,}</h3>{listed}</section>'
    if own.columns:
        rows = "".join(f"<tr><td>{_text(column)}<td>{_text(summary)}" for column, summary in own.columns.items())
        yield f"<section><h3>Columns</h3><table>{rows}</table></section>"
    yield "</div>"
    yield '<div class="row wide">'
    for title, positions in own.extremes.items():
        spread = {"tallest": own.height, "longest label": own.label_length}.get(title) or own.width
        yield _figures(title.capitalize(), data, positions) if spread.min < spread.max else ""
    yield "</div>"
    if own.rejects:
        reasons = ", ".join(f"{times:,} {reason}" for reason, times in own.rejects.items())
        rows = "".join(islice(_rejects(store, index, name), _REJECTS))
        yield f"<h3>Rejected: {_text(reasons)}</h3><table>{rows}</table>"


def preview(
    location: Location,
    split: str | None = None,
    *,
    output: Location | None = None,
    count: int = 60,
    seed: int = 0,
    storage_options: StorageOptions = None,
) -> str:
    """Write `count` samples of each split, its extremes, histograms and rejects as a page. Return its address."""
    if whole_number("--count", count, 1) > _MAX_SAMPLES:
        raise UsageError(f"--count is over the limit of {_MAX_SAMPLES:,}; got {count:,}")
    store = connect(location, storage_options)
    index = load_index(store)
    stem = re.sub(r"[^\w-]+", "_", os.path.basename(str(store).rstrip("/")))[:60]
    folder, name = connect_parent(output or f"{stem}-preview.html", storage_options)
    [before] = folder.ranges([(name, 0, 100)])
    if before is Fault.NOT_A_FILE or (isinstance(before, bytes) and before and b'content="shardkit"' not in before):
        raise UsageError(f"{folder.locate(name)} exists, and is no preview. Give another --output.")
    info = describe(store, index, split)
    page = [_HEAD, f"<title>{html.escape(printable(info.location))}</title><h1>{_text(info.location)}</h1>"]
    page.append(f"<p>{counted(info.count, 'sample')}, {human_size(info.bytes)}, labelled with {_text(info.labels)}</p>")
    for own, summary in info.splits.items():
        page += _split(store, index, own, summary, count, seed)
    with folder.create_loose(name) as file:
        file.write("\n".join(page).encode())
    return folder.locate(name)
