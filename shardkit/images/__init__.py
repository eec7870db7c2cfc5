"""Check, convert, decode and resize images. Only this package knows the codecs.

OpenCV and Pillow load on first need: plain crops that keep their bytes need neither.
"""

STORE_CHOICES = ("original", "jpeg", "png", "raw")  # the ways in which an image can be stored
