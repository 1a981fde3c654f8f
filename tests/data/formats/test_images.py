import gzip
import struct
import zlib

import msgspec
import numpy as np
import pytest
from PIL import Image, ImageOps

import singa_py
from singa_py import JobError
from singa_py.data.feed import Feed
from singa_py.data.formats.images.images import likely_shape
from singa_py.data.formats.images.pixels import decode, shape_of
from singa_py.data.formats.registry import AnyEncoding
from singa_py.job import prepare
from tests.data.formats.readers import files, job, source, table

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 6, 8, 3), np.uint8)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return files(path)[0]


@pytest.fixture
def root(tmp_path):
    for i, pixels in enumerate(PIXELS):
        name = f"{i:02}.{('png', 'PNG', 'Bmp')[i % 3]}"
        save(tmp_path / "train" / ("Zebra" if i < 6 else "ant") / name, pixels)
    return tmp_path


def test_classes_and_files_sort_by_bytes_and_strays_are_counted(root):
    for name in (".DS_Store", "ant/Thumbs.db", "ant/._06.png"):
        (root / "train" / name).write_text("not a picture")
    (root / "train/empty").mkdir()
    (root / "train/ant/loop").symlink_to(root / "train")
    found = source(root, train="train")
    train = found.splits["train"]
    assert found.encoding.target.labels == ["Zebra", "ant"]
    assert np.array_equal(train.x, PIXELS.transpose(0, 3, 1, 2))
    assert train.y.tolist() == [0] * 6 + [1] * 6
    assert "Passed over 5 " in train.notes[0] and ".DS_Store" in train.notes[0]
    assert likely_shape(files(root / "train")) == (3, 6, 8)
    assert source(root, train="train/[aZ]*/[01]*").fingerprints == found.fingerprints


def test_every_mode_gives_the_pixels_that_a_viewer_shows(tmp_path):
    grey = PIXELS[0, ..., :1]
    assert np.array_equal(decode(save(tmp_path / "a.png", grey[..., 0])), grey)
    for name in ("a.png", "a.tif", "a.pgm"):
        assert np.array_equal(decode(save(tmp_path / name, grey[..., 0] * np.uint16(257))), grey)
    palette = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([9, 8, 7, 1, 2, 3])
    assert decode(save(tmp_path / "a.gif", palette)).tolist() == [[[9, 8, 7], [1, 2, 3]]]
    clear = decode(save(tmp_path / "a.png", palette, transparency=1))
    assert clear.tolist() == [[[9, 8, 7], [255] * 3]]
    alpha = np.array([[[0, 100, 255, 255], [0, 100, 255, 51], [1, 2, 3, 0]]], np.uint8)
    over_white = [[[0, 100, 255], [204, 224, 255], [255] * 3]]
    assert decode(save(tmp_path / "a.png", alpha)).tolist() == over_white
    ink = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    np.testing.assert_allclose(decode(save(tmp_path / "a.jpg", ink))[0, 0], [255, 0, 0], atol=2)
    with pytest.raises(JobError, match=r"a\.tif: its 32-bit pixels"):
        decode(save(tmp_path / "a.tif", np.ones((2, 2), np.float32)))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_exif_rotation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = save(tmp_path / name, np.rot90(PIXELS[0]), exif=exif, lossless=True)
    assert np.array_equal(decode(file), PIXELS[0])
    assert shape_of(file) == (3, 6, 8)


@pytest.mark.parametrize("orientation", range(10))
def test_a_malformed_exif_tag_does_not_hide_the_orientation(tmp_path, orientation):
    def with_tags(name, *tags):
        entries = [struct.pack("<HHIHH", 0x0112, 3, 1, orientation, 0), *tags]
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries)
        return save(tmp_path / name, PIXELS[0], exif=exif + bytes(4))

    with_tags("clean.jpg")
    text_resolution = struct.pack("<HHI4s", 0x011B, 2, 4, b"300")
    with Image.open(tmp_path / "clean.jpg") as clean:
        upright = np.asarray(ImageOps.exif_transpose(clean))
    assert np.array_equal(decode(with_tags("odd.jpg", text_resolution)), upright)


def test_other_sizes_are_resized_and_counted(root):
    save(root / "train/ant/99.png", np.full((20, 9), 77, np.uint8))
    train = source(root, train="train").splits["train"]
    assert train.x.shape == (13, 3, 6, 8) and (train.x[-1] == 77).all()
    assert train.notes == ["1 picture(s) were resized to 6 x 8."]
    held = source(root, train="train", resize=[4, 5], holdout=0.25).splits
    assert held["test"].x.shape == (3, 3, 4, 5)
    assert len({*held["train"].names, *held["test"].names}) == 13


@pytest.mark.parametrize("limit", ["_MOST_UNCACHED_BYTES", "_MOST_UNCACHED_FILES"])
def test_large_folders_are_decoded_once_and_known_by_content(root, monkeypatch, limit):
    in_memory = source(root, train="train", resize=5)
    monkeypatch.setenv("SINGA_PY_DATA_CACHE", str(root / "cache"))
    monkeypatch.setattr(f"singa_py.data.formats.images.pixels.{limit}", 10)
    assert source(root, train="train", resize=5).fingerprints == in_memory.fingerprints
    (root / "train").rename(root / "moved")
    with monkeypatch.context() as patch:
        patch.delattr("singa_py.data.formats.images.pixels.decode")
        cached = source(root, train="moved", resize=5)
    assert cached.fingerprints == in_memory.fingerprints
    assert cached.splits["train"].notes == ["12 picture(s) were resized to 5 x 5."]
    assert isinstance(cached.splits["train"].x.base, np.memmap)
    save(root / "moved/Zebra/00.png", PIXELS[1])
    assert source(root, train="moved", resize=5).fingerprints != in_memory.fingerprints


def test_a_stored_encoding_reads_flat_folders_and_single_files(tmp_path):
    for label in "ab":
        save(tmp_path / f"train/{label}/0.png", PIXELS[0, ..., 0])
    stored = msgspec.json.encode(source(tmp_path, train="train").encoding)
    encoding = msgspec.json.decode(stored, type=AnyEncoding)
    paths = [save(tmp_path / name, PIXELS[1]).path for name in ("new/1.png", "new/2.png", "0.png")]
    new = encoding.read(files(tmp_path / "new", paths[2]), need_targets=False)
    assert new.names == list(map(str, paths)) and "y" not in new.columns
    assert np.array_equal(new.x[0, 0], Image.fromarray(PIXELS[1]).convert("L"))
    assert new.notes == ["3 picture(s) were turned grey."]


def huge_png():
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", 90_000, 90_000, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train/ant/bad.jpg", lambda good: b"<html>", r"bad\.jpg: this is not a picture"),
        ("train/ant/bad.png", lambda good: good[:90], r"bad\.png: the picture is damaged"),
        ("train/ant/bad.png", lambda good: huge_png(), r"bad\.png: the picture is too large"),
        ("train/bad.png", bytes, r"bad\.png: lies beside the classes"),
        ("test/yak/0.png", bytes, r"yak/0\.png: its class 'yak' is one that training never saw"),
    ],
)
def test_a_bad_picture_is_named(root, name, content, message):
    save(root / "test/ant/0.png", PIXELS[0])
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_bytes(content((root / "train/Zebra/00.png").read_bytes()))
    with pytest.raises(JobError, match=message):
        source(root, train="train", test="test")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": "."}, "its folders are splits, not classes"),
        ({"train": "train/ant"}, "of one class, 'ant'"),
        ({"train": "train", "test": "tset"}, "tset: cannot be read: No such file"),
        ({"train": "train", "crop": 6}, r"data\.crop: is the padding"),
        ({"train": "a.svm", "flip": True}, r"data\.flip: is for images"),
        ({"train": "a.svm", "resize": 4}, r"data\.resize: is for picture files"),
    ],
)
def test_a_job_that_does_not_fit_its_data_is_refused(root, data, message):
    (root / "a.svm").write_text("0 1:1\n1 2:1\n")
    with pytest.raises(JobError, match=message):
        prepare(job(root, data))


def test_crops_and_flips_are_drawn_by_step_and_place_and_only_in_training(root):
    data = {"train": "train", "crop": 1, "flip": True, "normalize": "none"}
    train, image = prepare(job(root, data)).data["train"], PIXELS[0].transpose(2, 0, 1)
    padded = np.pad(image, [(0, 0), (1, 1), (1, 1)]).astype("f")
    windows = [padded[:, i : i + 6, j : j + 8] for i in range(3) for j in range(3)]
    possible = {w.tobytes() for window in windows for w in (window, window[..., ::-1])}

    def drawn(count, address):
        return Feed(train, np.zeros(count, int), 4, address and np.array(address)).floats("x")

    assert {x.tobytes() for x in drawn(300, (0, 0))} == possible
    assert np.array_equal(drawn(20, (5, 0))[7:], drawn(13, (5, 7)))
    assert not np.array_equal(drawn(20, (5, 0)), drawn(20, (6, 0)))
    assert (drawn(20, None) == image).all()


def test_augmented_training_has_one_digest_on_1_and_3_workers(root):
    plain = table(root, {"train": "train", "resize": 5})
    augmented = table(root, plain["data"] | {"crop": 1, "flip": True})
    digest = singa_py.train(augmented, root / "one")["digest"]
    assert singa_py.train(augmented, root / "three", workers=3)["digest"] == digest
    assert singa_py.train(plain, root / "plain")["digest"] != digest


@pytest.mark.parametrize("labels", [[[3], [9]], [[19, 42], [0, 99]]])
def test_cifar_batches(tmp_path, labels):
    planes = np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32), np.uint8)
    content = np.hstack([np.array(labels, np.uint8), planes.reshape(2, -1)]).tobytes()
    (tmp_path / "batch_1.bin").write_bytes(content)
    (tmp_path / "batch_2.bin").write_bytes(gzip.compress(content))
    (tmp_path / "batches.meta.txt").write_text("\n".join("jihgfedcba") + "\n\n")
    found = source(tmp_path, train="batch_*.bin")
    assert np.array_equal(found.splits["train"].x, np.concatenate([planes, planes]))
    assert found.splits["train"].y.tolist() == [own[-1] for own in labels] * 2
    assert found.encoding.target.labels[3] == ("g" if len(labels[0]) == 1 else "3")
    picture = save(tmp_path / "new.png", planes[0].transpose(1, 2, 0))
    assert np.array_equal(found.encoding.read([picture], need_targets=False).x, planes[:1])
    (tmp_path / "batch_2.bin").write_bytes(content[:-1])
    with pytest.raises(JobError, match=r"batch_2\.bin: .* not a whole number of CIFAR's records"):
        source(tmp_path, train="batch_*.bin")


def test_a_dynamic_model_gets_the_crops_that_a_static_one_gets(root):
    (root / "model.py").write_text(
        "from singa_py import graph as g, nn\n"
        "from singa_py.tensor import SelectTensor\n"
        "def model(batch, scope):\n"
        "    x = g.reshape(scope.input(SelectTensor('x')), (144,))\n"
        "    return g.cross_entropy(nn.Linear(2, name='out')(scope, x), scope.ids('y'))\n"
    )
    stated, digests = table(root, {"train": "train", "crop": 2, "flip": True}), set()
    for static in False, True:
        stated["model"] = {"python": f"{root}/model.py:model", "static": static}
        digests.add(singa_py.train(stated, root / str(static))["digest"])
    assert len(digests) == 1
