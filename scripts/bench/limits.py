"""How soon input just past each stated limit is refused, with 2 GB of address space."""

import hashlib
import json
import re
import resource
import subprocess
import tarfile
import tempfile
import time
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from esslocal import InputError, load_model
from esslocal.formats import model_npz
from esslocal.formats.synthetic import draw_dataset
from esslocal.utils import limits
from scripts.bench.timing import print_table
from scripts.download import fetch_voc2006
from scripts.runs import run_esslocal, start_esslocal

_LIMIT_ADDRESS_SPACE = partial(resource.setrlimit, resource.RLIMIT_AS, (2 * 10**9,) * 2)
_OBJECT_XML = "<object><name>{}</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>{}</xmax>"
_OBJECT_XML += "<ymax>9</ymax></bndbox></object>"


def _write_file(path, content):
    """Write the text `content` or, if it is a byte limit, one zero byte more than that."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        file.write(content) if isinstance(content, str) else file.truncate(content + 1)
    return path


def _prepare_dataset_cases(directory):
    def prepare_check(name, file, content):
        draw_dataset(directory / name, images=3)
        _write_file(directory / name / file, content)
        return "check", directory / name

    def prepare_annotation(name, objects):
        return prepare_check(name, "Annotations/000000.xml", f"<annotation>{objects}</annotation>")

    _write_file(directory / "y/a.txt", "0 0.5 0.5 0.2 0.2")
    Image.new("L", (9, 9)).save(directory / "y/a.png")
    too_many_objects = _OBJECT_XML.format("a", 9) * (limits.MAX_OBJECTS_PER_IMAGE + 1)
    return {
        "Objects in an image": prepare_annotation("objects", too_many_objects),
        "A coordinate": prepare_annotation(
            "far", _OBJECT_XML.format("a", limits.MAX_COORDINATE + 1)
        ),
        "A class name": prepare_annotation(
            "name", _OBJECT_XML.format("a" * (limits.MAX_CLASS_NAME_BYTES + 1), 9)
        ),
        "An annotation file": prepare_check(
            "xml", "Annotations/000000.xml", limits.MAX_ANNOTATION_BYTES
        ),
        "A split list": prepare_check("list", "ImageSets/Main/val.txt", limits.MAX_TABLE_BYTES),
        "A class list": (
            "check",
            _write_file(directory / "y/classes.txt", limits.MAX_ANNOTATION_BYTES).parent,
        ),
        "data.yaml": ("check", _write_file(directory / "data.yaml", limits.MEGABYTE)),
        "A JSON file": ("check", _write_file(directory / "coco.json", limits.MAX_JSON_BYTES)),
    }


def _prepare_run_cases(directory):
    draw_dataset(data := directory / "data", images=12)
    run = "run", data, "--work", directory / "work"
    run_esslocal(*run, "--config", "paper")
    model, image_path = directory / "work/model.npz", data / "JPEGImages/000000.jpg"
    Image.new("1", (15_000, limits.MAX_IMAGE_PIXELS // 15_000 + 1)).save(directory / "bomb.png")
    trained = load_model(model)
    numbers = dict.fromkeys(trained.classes, limits.MAX_YOLO_CLASSES)
    replace(trained, about={"category_ids": numbers}).save(directory / "ids.npz")
    with zipfile.ZipFile(directory / "big.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr("a.npy", bytes(model_npz.MAX_BYTES + 1))
    with zipfile.ZipFile(directory / "many.npz", "w") as file:
        for number in range(model_npz.MAX_ARRAYS + 1):
            file.writestr(f"{number}.npy", b"")
    scoring, classic = ("evaluate", "--dataset", data, "--results"), (*run, "--config", "classic")
    as_yolo = image_path, "--format", "yolo", "-o", directory / "yolo"
    return {
        "Pixels in an image": ("localize", "--model", model, directory / "bomb.png"),
        "A YOLO category id": ("localize", "--model", directory / "ids.npz", *as_yolo),
        "A model's size": ("localize", "--model", directory / "big.npz", image_path),
        "A model's arrays": ("localize", "--model", directory / "many.npz", image_path),
        "A results file": (
            *scoring,
            _write_file(directory / "comp3_det_val_a.txt", limits.MAX_TABLE_BYTES),
        ),
        "A CSV file": (*scoring, _write_file(directory / "a.csv", limits.MAX_TABLE_BYTES)),
        "A config file": (*run, "--config", _write_file(directory / "a.toml", limits.MEGABYTE)),
        "A channel's points": (*classic, "--set=data.longest=4096"),
        "A box's features": (*classic, "--set=features.gradients.words=2000"),
    }


def _prepare_search_cases(directory):
    np.lib.format.open_memmap(
        directory / "map.npy", "w+", "f8", (10**4, limits.MAX_MAP_CELLS // 9999)
    )
    huge, weights = (
        _write_file(directory / "huge", limits.MAX_TABLE_BYTES),
        _write_file(directory / "weights", "1"),
    )
    points = "search", "--points", _write_file(directory / "points", "0 0 0\n" * 1500), "--size"
    graph = [{"words": [0, 0], "weight": 1, "relations": [{"first": 0, "second": 1}]}]
    patterns = _write_file(directory / "graph.json", json.dumps(graph))
    return {
        "Cells in a map": ("search", directory / "map.npy"),
        "A points file": ("search", "--points", huge, "--size", "9x9", "--weights", weights),
        "A weights file": (*points, "9x9", "--weights", huge),
        "Integral images": (*points, "12000x12000", "--weights", weights, "--min-size", "2x2"),
        "Matches of patterns": (*points, "9x9", "--patterns", patterns),
    }


def _time_archive_rejection(directory):
    """Only `make table2` unpacks one, so this is a call and not a command."""
    member, start = tarfile.TarInfo("VOC2006/a"), time.perf_counter()
    member.type, member.size = tarfile.DIRTYPE, limits.MAX_UNPACKED_BYTES + 1
    (directory / "a.tar").write_bytes(content := member.tobuf() + bytes(1024))
    try:
        fetch_voc2006(
            directory / "voc", str(directory), {"a.tar": hashlib.sha256(content).hexdigest()}
        )
    except InputError as error:
        return time.perf_counter() - start, str(error)
    return np.inf, "not refused"


def _time_rejection(arguments):
    """Return the seconds until the command fails, and the line that names the limit."""
    start = time.perf_counter()
    with start_esslocal(
        *arguments, preexec_fn=_LIMIT_ADDRESS_SPACE, stdout=subprocess.PIPE
    ) as process:
        lines = "".join(process.communicate()).splitlines()
    limit_lines = [
        line for line in lines if re.search("limit|over |bytes|larger|up to|from 0", line)
    ]
    is_rejected = process.returncode == 1 and limit_lines
    return time.perf_counter() - start, limit_lines[
        0
    ] if is_rejected else f"not refused: {lines[-1:]}"


def measure_rejections(options):
    with tempfile.TemporaryDirectory(dir=options.out) as temporary:
        directory = Path(temporary).resolve()
        cases = (
            _prepare_dataset_cases(directory)
            | _prepare_run_cases(directory)
            | _prepare_search_cases(directory)
        )
        outcomes = {name: _time_rejection(arguments) for name, arguments in cases.items()}
        outcomes["An archive"] = _time_archive_rejection(directory)
    rows = [
        [name, f"{seconds:.2f}", message.replace(f"{directory}/", "").strip()[:100]]
        for name, (seconds, message) in outcomes.items()
    ]
    print_table("Limits", ["Limit", "Seconds", "Message"], rows)
