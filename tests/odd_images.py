"""Seeded JPEGs and PNGs whose structure is odd: in their markers, scans, chunks and zlib streams.

Each maker returns a file, and the clean file that it was made from if the oddities leave its picture as it is.
"""

import re
import struct
import zlib

import numpy as np
from PIL import Image

from helpers import encoded, pixels

END = b"\xff\xd9"
ADAM7 = (0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def odd_tags(pick):
    """TIFF data with tags of any type, none of which turns the picture."""
    tags = sorted(pick.sample([0x0112, 0x011A, 0x0128, 0x8769, 0xB001, 0xB002], pick.randint(0, 4)))
    entries = b""
    for tag in tags:
        value = pick.choice([0, 1]) if tag == 0x0112 else pick.choice([0, 2, 8, 60_000])
        kind = pick.choice([5 if tag == 0x011A else 3, pick.randint(0, 13)])
        entries += struct.pack("<HHII", tag, kind, pick.choice([0, 1, 1, 1, 1, 2, 10**6]), value)
    data = b"II*\0\x08\0\0\0" + struct.pack("<H", len(tags)) + entries + bytes(4)
    return data[: pick.choice([None, None, pick.randrange(len(data))])]


def header_oddity(pick):
    noise = pick.randbytes(pick.choice([0, 1, 2, 5, 9, 40]))
    return pick.choice(
        [
            b"\xff\xd8",
            b"\xff\x01",
            b"\xff" * pick.randint(1, 5),
            b"\xff\x00",
            b"\0junk",
            bytes([0xFF, pick.randint(0xD0, 0xD7)]),
            segment(pick.randint(0xF0, 0xFD), noise),
            segment(pick.randint(0xE0, 0xEF), noise),
            segment(0xFE, noise + pick.choice([b"", END, b"\xff\xda", b"\xff\xc0"])),
            segment(0xFE, bytes(65_533)),
            b"\xff\xfe\0" + bytes([pick.randint(0, 1)]),
            segment(0xE0, b"JFIF" + noise[:9]),
            segment(0xE0, b"JFXX\0\x10" + encoded(pixels(0, 8, 8))),
            segment(0xE1, b"Exif\0\0" + pick.choice([odd_tags(pick), noise])),
            segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0" + noise),
            segment(0xE2, b"ICC_PROFILE\0" + noise),
            segment(0xE2, b"MPF\0" + odd_tags(pick)),
            segment(0xED, b"Photoshop 3.0\x008BIM" + noise),
            segment(0xEE, b"Adobe" + noise[:5]),
        ]
    )


def mangled(data, pick, start=0):
    """Flip, zero, drop or repeat some bytes."""
    at, size = pick.randrange(start, len(data)), pick.choice([1, 1, 2, 8, 200])
    piece = data[at : at + size]
    flipped = bytes([piece[0] ^ 1 << pick.randrange(8)]) + piece[1:]
    return data[:at] + pick.choice([flipped, flipped, bytes(len(piece)), b"", piece * 2]) + data[at + size :]


def odd_jpeg(pick, height, width):
    image = Image.fromarray(pixels(pick.getrandbits(32), height, width, pick.choice([1, 3])))
    options = {"quality": pick.randint(5, 100), "optimize": pick.random() < 0.5, "progressive": pick.random() < 0.4}
    if image.mode == "RGB":
        options |= pick.choice([{"keep_rgb": True}, *({"subsampling": kind} for kind in (0, 1, 2, 2))])
    if pick.random() < 0.2:
        options["restart_marker_blocks"] = pick.randint(1, 9)
    clean = encoded(image, **options)
    header, at = [], 2
    while clean[at + 1] != 0xDA:
        header.append(clean[at : (at := at + 2 + int.from_bytes(clean[at + 2 : at + 4]))])
    scans = re.split(rb"(?=\xff[\xc4\xda])", clean[at:-2])[1:]
    for _ in range(pick.choice([0, 1, 1, 2, 4])):
        header.insert(pick.randint(1, len(header)), header_oddity(pick))
    tail = pick.choice([b"", b"", b"", bytes(30), b"\xff" * 9]) + END + pick.choice([b"", b"", b"more", clean[:40]])
    if pick.random() < 0.5:
        return clean[:2] + b"".join(header + scans) + tail, clean
    pieces = pick.choice([header, scans])
    at = pick.randrange(len(pieces))
    pieces[at : at + 1] = pick.choice(
        [[], [pieces[at]] * 2, [header_oddity(pick), pieces[at]], *([mangled(pieces[at], pick)] for _ in range(4))]
    )
    return clean[:2] + b"".join(header + scans[: pick.choice([None, None, None, at])]) + tail, None


def harmless_chunk(pick, is_large):
    """A chunk that is no part of the picture, whether or not it is well formed."""
    kinds = "bKGD sBIT gAMA cHRM sRGB iCCP cICP pHYs oFFs tIME hIST sPLT sCAL pCAL fcTL fdAT acTL abcd vpAg ABCD a1!d"
    keyword = pick.choice([b"Title", b"date:create", b"interlace", b"bbox", b"transparency", b"exif", b""]) + b"\0"
    text = b"x" * pick.choice([0, 20, 2_000_000 if pick.random() < 0.2 else 300])
    huge = [chunk(pick.choice([b"mkBT", b"tEXt"]), keyword + bytes(9_000_000))] if is_large else []
    return pick.choice(
        [
            *(
                chunk(kind.encode(), pick.randbytes(pick.choice([0, 1, 2, 3, 4, 6, 7, 8, 9, 26, 32])))
                for kind in kinds.split()
            ),
            chunk(b"gAMA", struct.pack(">I", 45455)),
            chunk(b"sRGB", b"\0"),
            chunk(b"acTL", struct.pack(">II", 2, 0)),
            chunk(b"iCCP", keyword + b"\0" + zlib.compress(text)),
            chunk(b"eXIf", odd_tags(pick)),
            chunk(b"tEXt", keyword + text),
            chunk(b"tEXt", b"Title\0x") * 1200,
            chunk(b"zTXt", keyword + bytes([pick.randint(0, 1)]) + zlib.compress(text)),
            chunk(b"iTXt", keyword + b"\0\0\0\0" + text),
            chunk(b"iTXt", keyword + b"\1\0\0\0" + zlib.compress(text)),
            *huge * 4,
        ]
    )


def filtered_rows(samples, bits, pick):
    """Pack samples into rows, of which some may be coded as the difference from the row above."""
    packed = np.packbits(np.unpackbits(samples[..., None], axis=-1)[..., 8 - bits :].reshape(len(samples), -1), axis=1)
    is_up = np.array(pick.choices([False, True], [1, pick.choice([0, 1])], k=len(packed)))
    above = np.vstack([np.zeros_like(packed[:1]), packed[:-1]])
    return np.column_stack([2 * is_up.astype(np.uint8), packed - above * is_up[:, None]]).tobytes()


def with_window(stream, power):
    first = power << 4 | 8
    return bytes([first, -(first << 8) % 31]) + stream[2:]


def odd_png(pick, height, width):
    colour, bits = pick.choice(
        [(0, 8)] * 3 + [(2, 8)] * 3 + [(0, 1), (0, 4), (3, 1), (3, 2), (3, 4), (3, 8), (4, 8), (6, 8)]
    )
    count = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[colour]
    # Rows repeat at a distance, so that the stream needs its window.
    planes = [np.tile(pixels(pick.getrandbits(32), 7, width), (height // 7 + 1, 1))[:height] for _ in range(count)]
    samples, is_interlaced = np.dstack(planes) >> 8 - bits, pick.random() < 0.2
    passes = [samples[y::dy, x::dx] for x, y, dx, dy in ADAM7] if is_interlaced else [samples]
    rows = b"".join(filtered_rows(part, bits, pick) for part in passes if part.size)
    stream = zlib.compress(rows, pick.choice([0, 1, 6]))
    start = [
        b"\x89PNG\r\n\x1a\n",
        chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour, 0, 0, is_interlaced)),
    ]
    if colour == 3:
        start.append(
            chunk(b"PLTE", pick.choice([pick.randbytes(3 << bits), bytes(sorted(pick.randbytes(1 << bits) * 3))]))
        )
        start += [chunk(b"tRNS", pick.randbytes(pick.randint(1, 1 << bits)))] * pick.randint(0, 1)
    clean = b"".join([*start, chunk(b"IDAT", stream), chunk(b"IEND", b"")])
    is_harmless = pick.random() < 0.6
    if is_harmless:
        streams = [
            stream,
            with_window(stream, pick.randint(0, 7)),
            stream + b"more",
            stream[:-4],
            zlib.compress(rows + b"more"),
        ]
    else:
        streams = [
            stream,
            mangled(stream, pick),
            mangled(stream[:40], pick) + stream[40:],
            zlib.compress(mangled(rows, pick)),
        ]
    stream = pick.choice([stream, *streams])
    cuts = sorted(pick.choices([0, 1, 2, len(stream) // 2, len(stream) - 2, len(stream)], k=pick.choice([0, 0, 1, 3])))
    data = [chunk(b"IDAT", stream[first:last]) for first, last in zip([0, *cuts], [*cuts, None], strict=True)]
    end = [chunk(b"IEND", pick.choice([b""] * 9 + [b"x"])) + pick.choice([b"", b"", b"more"])]
    for _ in range(pick.choice([0, 1, 1, 2, 3])):
        extra = harmless_chunk(pick, height * width > 10**5)
        start, end = pick.choice(
            [([*start, extra], end), ([*start[:2], extra, *start[2:]], end), (start, [extra, *end])]
        )
    pieces = start + data + end
    if not is_harmless and pick.random() < 0.5:
        at, size = pick.randrange(1, len(pieces)), pick.choice([0, 1, 2, 3, 6, 7, 900])
        extra = chunk(pick.choice([b"PLTE", b"tRNS", b"IHDR", b"IDAT", b"pHYs"]), pick.randbytes(size))
        pieces[at : at + 1] = pick.choice([[], [pieces[at]] * 2, [extra, pieces[at]], [extra, pieces[at]]])
    return b"".join(pieces), clean if is_harmless else None
