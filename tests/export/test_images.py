import io
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from fedfit_core.support.errors import DataError
from fedfit_export.inputs import ImageModality
from fedfit_export.inputs.images import decoding

SHAPE = (16, 16, 3)
_rows, _columns = np.mgrid[:48, :64]
PHOTO = Image.fromarray(np.dstack([_rows * 5, _columns * 4, _rows + _columns]).astype(np.uint8))


def decode_image(image, shape):
    return ImageModality(shape).decode(image)


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def distance(one, other):
    return np.abs(decode_image(one, SHAPE).astype(int) - decode_image(other, SHAPE)).mean()


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        ("RGB", "JPEG"),
        ("CMYK", "JPEG"),
        ("RGBA", "PNG"),
        ("RGB", "GIF"),
        ("RGB", "WEBP"),
        ("RGB", "TIFF"),
    ],
)
def test_the_way_a_photo_was_saved_does_not_matter(mode, format):
    assert distance(saved(PHOTO.convert(mode), format), PHOTO) < 4


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, "FLIP_LEFT_RIGHT"),
        (3, "ROTATE_180"),
        (4, "FLIP_TOP_BOTTOM"),
        (5, "TRANSPOSE"),
        (6, "ROTATE_90"),
        (7, "TRANSVERSE"),
        (8, "ROTATE_270"),
    ],
)
def test_every_exif_orientation_comes_out_upright(orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(PHOTO.transpose(Image.Transpose[stored]), "JPEG", exif=exif)
    assert distance(file, PHOTO) < 4
    assert distance(Image.open(io.BytesIO(file)), PHOTO) < 4


def test_sixteen_bit_grey_is_scaled_and_not_clipped():
    grey = PHOTO.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert distance(saved(deep, "PNG"), grey) == 0


def test_transparent_pixels_are_white_whatever_they_hide():
    assert (decode_image(Image.new("LA", (4, 4), (7, 0)), SHAPE) == 255).all()


def test_a_wide_image_is_cropped_to_its_centre():
    wide = np.zeros((16, 48, 3), np.uint8)
    wide[:, 16:32] = 200
    assert (decode_image(wide, SHAPE) == 200).all()


def test_arrays_in_float_or_channels_first_are_converted():
    pixels = np.asarray(PHOTO)
    for variant in (pixels / 255, pixels.astype(np.float32), pixels.transpose(2, 0, 1)):
        assert distance(variant, PHOTO) == 0


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"", "empty"),
        (b"<html></html>", "none of JPEG, PNG"),
        (saved(PHOTO, "JPEG")[:700], "truncated"),
        (b"\0\0\0\x18ftypheic" + bytes(20), "damaged, or none of HEIF"),
        ("missing.png", "missing.png: No such file"),
        (np.full((8, 8), -1.5), "neither"),
        (np.full((8, 8), np.nan), "neither"),
        (np.zeros((2, 8, 8, 3), np.uint8), r"got \(2, 8, 8, 3\)"),
        ([[1, 2]], "not a list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_the_cause(image, message):
    with pytest.raises(DataError, match=message):
        decode_image(image, SHAPE)


def test_too_many_pixels_are_refused_before_decoding(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1000)
    with pytest.raises(DataError, match="more than 1,000 pixels"):
        decode_image(saved(PHOTO, "PNG")[:100], SHAPE)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "CMYK", "LA", "1"])
def test_a_large_photo_is_shrunk_to_the_same_picture_in_any_mode(mode):
    large = PHOTO.resize((1003, 751), Image.Resampling.BILINEAR).convert(mode)
    assert distance(saved(large, "TIFF"), PHOTO.convert("L" if mode in ("LA", "1") else "RGB")) < 4


def test_heic_is_read_upright_through_its_plugin():
    import pillow_heif

    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    stored = pillow_heif.from_pillow(PHOTO.transpose(Image.Transpose.ROTATE_90))
    stored.save(file, quality=95, exif=exif.tobytes())
    assert distance(file.getvalue(), PHOTO) < 4


def test_an_integer_image_in_bytes_is_not_taken_for_sixteen_bits():
    assert decode_image(Image.fromarray(np.full((8, 8), 200, np.int32)), SHAPE).min() == 200


def ramp(low, high):
    return np.tile(np.linspace(low, high, 16).round().astype(np.uint16), (16, 1))


@pytest.mark.parametrize("span", [(0, 255), (0, 1023), (100, 4095), (29_300, 30_320), (0, 65_535)])
@pytest.mark.parametrize("ending", [".png", ".tiff", None])
@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bits_keep_the_picture_in_any_part_of_their_range(span, ending, channels):
    values = np.dstack([ramp(*span)] * channels)
    image = cv2.imencode(ending, values)[1].tobytes() if ending else values
    assert np.abs(decode_image(image, SHAPE)[0, :, 0] - 17 * np.arange(16)).max() <= 1


def test_a_dark_picture_stays_dark_when_it_is_widened_to_sixteen_bits():
    assert (decode_image(ramp(0, 15) * 257, SHAPE)[:, :, 0] == ramp(0, 15)).all()


@pytest.mark.parametrize("fourth", [0, 255])
def test_a_cameras_unused_fourth_channel_is_ignored(fourth):
    frame = np.dstack([np.asarray(PHOTO), np.full((48, 64), fourth, np.uint8)])
    assert distance(frame, PHOTO) == distance(saved(Image.fromarray(frame), "PNG"), PHOTO) == 0


def test_opencvs_channel_order_applies_to_arrays_only():
    file, expected = saved(PHOTO, "PNG"), decode_image(PHOTO, SHAPE)
    frame = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR)
    for image in (frame, cv2.cvtColor(frame, cv2.COLOR_BGR2BGRA), expected[:, :, ::-1], file):
        assert (ImageModality(SHAPE, channel_order="bgr").decode(image) == expected).all()


def test_padding_and_stretching_keep_the_edges_that_a_crop_drops():
    wide = np.zeros((16, 64, 3), np.uint8)
    wide[:, :16] = 255
    crop, pad, stretch = (ImageModality(SHAPE, rule) for rule in ("crop", "pad", "stretch"))
    assert crop.decode(wide).max() == 0 and (stretch.decode(wide)[:, 0] == 255).all()
    assert pad.decode(wide)[:, 0, 0].tolist() == [114] * 6 + [255] * 4 + [114] * 6
    assert pad.decode(np.zeros((1, 500), np.uint8)).min() == 0
    assert "--resize stretch" in crop.warnings_for(1)[0]
    assert not crop.warnings_for(2) and not pad.warnings_for(1)


def test_an_open_file_is_read_whole_and_left_as_it_was():
    Path("photo.png").write_bytes(content := saved(PHOTO, "PNG"))
    with Path("photo.png").open("rb") as file:
        start = file.read(4)
        assert distance(file, PHOTO) == 0 and start + file.read() == content
    reading, writing = os.pipe()
    os.write(writing, content), os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        assert distance(pipe, PHOTO) == 0 and not pipe.closed
    with Path("photo.png").open() as text, pytest.raises(DataError, match="binary mode"):
        decode_image(text, SHAPE)
    with pytest.raises(DataError, match="closed file"):
        decode_image(file, SHAPE)


def test_a_hot_pixel_or_a_shallow_alpha_does_not_flatten_sixteen_bits():
    hot, with_alpha = ramp(29_300, 30_320), np.dstack([*[ramp(0, 4095)] * 3, ramp(4095, 4095)])
    hot[5, 5] = 65_535
    for values in (hot, with_alpha):
        assert np.abs(decode_image(values, SHAPE)[0, :, 0] - 17 * np.arange(16)).max() <= 1
