"""The examples in the README and the docs run as written, though with smaller settings."""

import ast
import importlib.util
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from esslocal.config import get_default_name
from esslocal.formats.synthetic import paint
from esslocal.images.video import Frame, open_video_writer
from scripts.settings_page import render_settings_page
from tests.commands import OVERRIDES_BY_CONFIG, run_cli
from tests.retrieval.colours import ColourExtractor

REPOSITORY_ROOT = Path(__file__).parents[1]
DOC_PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
PYTHON_PAGE = REPOSITORY_ROOT / "docs/python.md"
TRACKING_PAGE = REPOSITORY_ROOT / "docs/tracking.md"


@pytest.fixture(autouse=True)
def use_colour_features(monkeypatch):
    """Index images for `find` by colour, which needs no backbone."""
    monkeypatch.setattr("esslocal.retrieval.collection.PatchExtractor", ColourExtractor)


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


def extract_commands(page):
    """Return the arguments of each `esslocal` command in the page's `sh` blocks."""
    lines = "\n".join(extract_code_blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("esslocal ")]


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


def run_cells(page):
    """Run the page's Python blocks as notebook cells; return the namespace and each last value."""
    namespace, values = {}, []
    for code in extract_code_blocks(page, "python"):
        if "timm" in code:
            pytest.importorskip("timm", reason="needs the deep extra")
        module = ast.parse(code)
        last = module.body.pop() if isinstance(module.body[-1], ast.Expr) else None
        exec(compile(module, page.name, "exec"), namespace)
        if last:
            values.append(eval(compile(ast.Expression(last.value), page.name, "eval"), namespace))
    return namespace, values


@parametrize_pages(
    page
    for page in DOC_PAGES
    if extract_code_blocks(page, "python") and page not in (PYTHON_PAGE, TRACKING_PAGE)
)
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "esslocal" in run_cells(page)[0]


def test_notebook_example_displays_its_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    annotated_image, metrics, detections, sheet, counts, *_ = run_cells(PYTHON_PAGE)[1]
    assert annotated_image._repr_png_().startswith(b"\x89PNG")
    assert metrics.ap > 0.5
    for table in detections, sheet:
        assert table._repr_html_().startswith("<img")
        assert table._repr_html_().count("<tr>") == len(table) + 1 > 1
    assert counts.sum() >= len(sheet)


def test_tracking_recipe_counts_two_objects_that_pass_in_turn(finished, tmp_path, monkeypatch):
    pytest.importorskip("trackers", reason="needs `pip install --no-deps trackers`")
    monkeypatch.chdir(tmp_path)
    shutil.copy(finished / "model.npz", tmp_path)
    with open_video_writer(Path("clip.mp4")) as write_frame:
        for index in range(12):
            left = 3 * index + (10 if index < 6 else 110)
            boxes, rng = np.array([[left, 40, left + 75, 115]]), np.random.default_rng(0)
            write_frame(Frame(index, index / 25, paint((240, 160), ["dice"], boxes, rng)))
    assert run_cells(TRACKING_PAGE)[0]["object_count"] == 2


@parametrize_pages(filter(extract_commands, DOC_PAGES))
def test_commands(page, drawn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory, pattern in (("photos", "[JA]*/*"), ("new", "JPEGImages/*0.jpg")):
        Path(directory).mkdir()
        for path in drawn.glob(pattern):
            shutil.copy(path, directory)
    np.save("map.npy", np.random.default_rng(0).normal(size=(30, 40)))
    for arguments in extract_commands(page):
        if {"deep", "fast"} & {*arguments} and not importlib.util.find_spec("transformers"):
            pytest.skip("needs the deep extra")
        if "--classifier" in arguments:
            pytest.importorskip("timm", reason="needs the deep extra")
        if arguments[0] in ("run", "extract", "sweep") and "photos/" in arguments:
            config = (
                arguments[arguments.index("--config") + 1]
                if "--config" in arguments
                else get_default_name()
            )
            arguments += [f"--set={override}" for override in OVERRIDES_BY_CONFIG[config]]
        if arguments[0] in ("run", "localize", "prelabel", "sweep"):  # Tests run in parallel.
            arguments += ["--jobs", "1"]
        run_cli(*arguments, status=0)


def test_settings_reference_matches_the_settings_types():
    actual = (REPOSITORY_ROOT / "docs/settings.md").read_text("utf-8")
    assert actual == render_settings_page(), "run `python -m scripts.settings_page`"


@parametrize_pages(DOC_PAGES)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert not [target for target in targets if not (page.parent / target).exists()]
