"""Check an image file of any format, which its bytes tell."""

from shardkit.errors import BadImage, Fault
from shardkit.images import jpeg, png
from shardkit.images.common import Checked


def check(data: bytes) -> Checked:
    """Check what can be checked without converting the image, or raise `BadImage`."""
    if data.startswith(jpeg.START):
        return jpeg.check(data)
    if data.startswith(png.SIGNATURE):
        return png.check(data)
    if not data:
        raise BadImage(Fault.EMPTY)
    return data, None
