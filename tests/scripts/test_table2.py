import hashlib
import tarfile

import numpy as np
from click.testing import CliRunner
from PIL import Image

from esslocal.formats.synthetic import paint
from scripts import download
from scripts.experiments import table2
from scripts.runs import VOC2006_CLASSES
from scripts.small import SMALL_SETTINGS
from tests.scripts.test_download import server_url  # noqa: F401


def write_synthetic_archive(directory, split, rng):
    """Write an archive in VOC2006's layout, with three drawn images per class."""
    root, labels = directory / split / "VOCdevkit/VOC2006", VOC2006_CLASSES.split(",") * 3
    for name in ("PNGImages", "Annotations", "ImageSets"):
        (root / name).mkdir(parents=True)
    for number, label in enumerate(labels):
        left, top = rng.integers(5, 60, 2)
        pixels = paint((160, 160), [label], np.array([[left, top, left + 90, top + 90]]), rng)
        Image.fromarray(pixels).save(root / f"PNGImages/{split}{number}.png")
        (root / f"Annotations/{split}{number}.txt").write_text(
            "# PASCAL Annotation Version 1.00\nObjects with ground truth : 1\n"
            f'Original label for object 1 "PAS{label}" : "PAS{label}"\n'
            f'Bounding box for object 1 "PAS{label}" (Xmin, Ymin) - (Xmax, Ymax) : '
            f"({left + 1}, {top + 1}) - ({left + 90}, {top + 90})\n",
            newline="\r\n",
        )
    (root / f"ImageSets/{split}.txt").write_text(
        "".join(f"{split}{n}\n" for n in range(len(labels)))
    )
    with tarfile.open(path := directory / f"voc2006_{split}.tar", "w") as archive:
        archive.add(root.parent, "VOCdevkit")
    return path.name, hashlib.sha512(path.read_bytes()).hexdigest()


def test_download_train_and_print_despite_an_unreadable_image(tmp_path, server_url, monkeypatch):  # noqa: F811
    rng = np.random.default_rng(0)
    digests = dict(
        write_synthetic_archive(tmp_path / "served", split, rng) for split in ("trainval", "test")
    )
    monkeypatch.setattr(download, "ARCHIVE_DIGESTS", digests)
    monkeypatch.chdir(tmp_path)
    config = tmp_path / "small.toml"
    config.write_text("\n".join(['extends = "paper"', *SMALL_SETTINGS["paper"]]))
    arguments = ["--mirror", server_url, "--config", str(config)]
    for expected_status in (0, 1):
        result = CliRunner().invoke(table2.main, arguments, catch_exceptions=False)
        assert result.exit_code == expected_status
        assert "Protocol: voc2006" in result.stdout
        mean_row = next(line for line in result.stdout.splitlines() if line.startswith("mean"))
        assert float(mean_row.split()[1]) > 0.2
        assert "MSL" not in result.stdout  # These are not the official test images.
        (tmp_path / "data/downloads/VOC2006/PNGImages/test0.png").write_bytes(b"")
