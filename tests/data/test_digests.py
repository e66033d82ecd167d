import hashlib

import numpy as np
from PIL import ExifTags, Image

from branchify.data import digests
from branchify.data.digests import digest_of, digests_of
from branchify.data.samples import Sample

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def saved(path, image, **options):
    image.save(path, **options)
    return path


def test_the_digest_that_models_store_is_pinned():
    expected = hashlib.sha256(b"rgb (8, 6)" + PIXELS.tobytes()).hexdigest()[:16]
    assert digest_of(PIXELS) == int(expected, 16)


def test_copies_in_other_formats_and_orientations_are_one_image(tmp_path):
    image, exif = Image.fromarray(PIXELS), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    files = [
        saved(tmp_path / "a.png", image),
        saved(tmp_path / "b.bmp", image),
        saved(tmp_path / "c.webp", image, lossless=True),
        saved(tmp_path / "d.tif", image.convert("RGBA")),
        saved(tmp_path / "e.png", image.transpose(Image.Transpose.ROTATE_90), exif=exif),
    ]
    assert set(map(digest_of, files)) == {digest_of(PIXELS)}


def test_one_level_or_another_shape_makes_another_image(tmp_path):
    changed, deep = PIXELS.copy(), PIXELS[..., 0].astype(np.uint16) * 16
    changed[0, 0, 0] ^= 1
    deep_files = [saved(tmp_path / f"{step}.png", Image.fromarray(deep + step)) for step in (0, 1)]
    assert len(set(map(digest_of, [PIXELS, changed, PIXELS.reshape(8, 6, 3), *deep_files]))) == 5
    assert digest_of(saved(tmp_path / "deep.tif", Image.fromarray(deep))) == digest_of(deep_files[0])


def test_unreadable_files_are_copies_of_nothing(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.png").write_bytes(b"")
    assert len({digest_of(tmp_path / f"{name}.png") for name in "abc"}) == 3


def test_digests_come_in_order_and_are_computed_once(monkeypatch):
    samples = [Sample(str(level), "a", np.full((2, 2), level, np.uint8)) for level in range(100)]
    expected = [digest_of(sample.image) for sample in samples]
    assert digests_of(samples) == expected
    monkeypatch.delattr(digests, "digest_of")
    assert digests_of(samples[::-1]) == expected[::-1]
