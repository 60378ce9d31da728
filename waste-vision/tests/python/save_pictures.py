"""Saves one picture in every format and mode that Pillow writes, into the folder given.

Beside each NAME is NAME.seen: what Pillow reads back, upright, as a PNG. NAME.shrunk, where there is
one, is that at the size that a limit of 16 patches gives.
"""

import io
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageChops, ImageDraw, ImageOps

MODES = {
    "png": "1 L LA P RGB RGBA I;16",
    "jpeg": "L RGB CMYK",
    "gif": "1 L P RGBA",
    "bmp": "1 L P RGB RGBA",
    "tga": "L LA P RGB RGBA",
    "webp": "RGB RGBA",
}
VARIANTS = {
    "jpeg": [{"progressive": True}, {"subsampling": 0}, {"restart_marker_rows": 1}],
    "gif": [{"interlace": False}],
    "tga": [{"rle": True}, {"orientation": 1}],
    "webp": [{"lossless": True}],
}


def picture(width: int, height: int) -> Image.Image:
    ramp = Image.linear_gradient("L")
    planes = [ramp, ramp.rotate(90), Image.radial_gradient("L"), ramp.rotate(180)]
    image = Image.merge("RGBA", planes).resize((width, height))
    draw = ImageDraw.Draw(image)
    draw.rectangle((3, 4, width // 3, height // 4), fill=(20, 30, 40, 255))
    draw.rectangle((width // 2, height // 2, width - 4, height - 9), fill=(0, 0, 0, 0))
    return image


def in_mode(image: Image.Image, mode: str) -> Image.Image:
    if mode == "I;16":
        return image.convert("L").convert("I").point(lambda value: value * 257).convert(mode)
    return image.convert(mode) if "A" in mode else image.convert("RGB").convert(mode)


def saved(image: Image.Image, kind: str, **options: object) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def psd(image: Image.Image, packed: bool) -> bytes:
    """Pillow reads this format, and does not write it."""
    mode = {"L": 1, "P": 2, "RGB": 3, "RGBA": 3, "CMYK": 4}[image.mode]
    planes = (ImageChops.invert(image) if mode == 4 else image).split()
    colours = bytes(image.getpalette() or []).ljust(768 if mode == 2 else 0, b"\0")
    palette = b"".join(colours[channel::3] for channel in range(3))
    data, width = b"".join(plane.tobytes() for plane in planes), image.width
    if packed:
        rows = [data[start : start + width] for start in range(0, len(data), width)]
        rows = [b"".join(pack(row[at : at + 5]) for at in range(0, width, 5)) for row in rows]
        data = b"".join([*(struct.pack(">H", len(row)) for row in rows), *rows])
    head = struct.pack(
        ">4sH6xHIIHHI", b"8BPS", 1, len(planes), *image.size[::-1], 8, mode, len(palette)
    )
    return head + palette + struct.pack(">IIH", 0, 0, packed) + data


def pack(run: bytes) -> bytes:
    is_repeat = len(run) > 1 and len(set(run)) == 1
    return bytes([257 - len(run), run[0]] if is_repeat else [len(run) - 1, *run])


def files() -> Iterator[tuple[str, bytes]]:
    image = picture(61, 45)
    for kind, modes in MODES.items():
        for mode in modes.split():
            for number, options in enumerate([{}, *VARIANTS.get(kind, [])]):
                yield f"{mode}-{number}.{kind}", saved(in_mode(image, mode), kind, **options)
    for mode in ["L", "P", "RGB", "RGBA", "CMYK"]:
        for packed in [False, True]:
            yield f"{mode}-{packed}.psd", psd(in_mode(image, mode), packed)
    yield "clear-palette.png", saved(image.quantize(), "png")
    yield "clear-colour.png", saved(image.convert("RGB"), "png", transparency=(20, 30, 40))
    for kind in ["gif", "png", "webp"]:
        frames = {"save_all": True, "append_images": [image.convert("RGB").rotate(180)]}
        yield f"animated.{kind}", saved(image.convert("RGB"), kind, **frames)
    for kind in ["jpeg", "png", "webp"]:
        for turn in range(1, 9):
            (exif := Image.Exif())[0x0112] = turn
            yield f"turned-{turn}.{kind}", saved(image.convert("RGB"), kind, exif=exif)
    early = saved(image, "png", exif=exif)
    start, end = early.index(b"eXIf") - 4, early.index(b"IDAT") - 4
    yield "turned-late.png", early[:start] + early[end:-12] + early[start:end] + early[-12:]


def main(folder: Path) -> None:
    for name, data in files():
        (folder / name).write_bytes(data)
        seen = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        if seen.mode == "I;16":
            seen = seen.point(lambda value: value / 257)
        seen.convert("RGBA").save(folder / f"{name}.seen", "png")
    # A tall image is shrunk down first, and a wide one across.
    for size, shrunk in [((56, 224), (28, 112)), ((448, 112), (112, 28))]:
        noise = Image.merge("RGBA", [Image.effect_noise(size, 90) for _ in range(4)])
        noise.save(folder / f"{size[0]}.png")
        noise.resize(shrunk, Image.Resampling.BICUBIC).save(folder / f"{size[0]}.png.shrunk", "png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
