import os
import shutil
import subprocess
from dataclasses import replace

import lxml.html
import pytest

from esslocal.boxes import Detections
from esslocal.report.page import render_page
from esslocal.report.summary import RunResults
from tests.formats.samples import write_file, write_image
from tests.scoring.factories import make_annotation

HTML_INJECTION = '"><script>console.error(1)</script><img src=x>'
CAT_BOX = (0, 0, 40, 40)
OTHER_BOX = (50, 30, 90, 60)


@pytest.fixture
def run(tmp_path):
    """Three images with an object of caption class. Only two cats are detected."""
    images = [
        write_image(tmp_path / "a.png"),
        write_image(tmp_path / "b.png"),
        write_file(tmp_path / "c.png", ""),
    ]
    ids = ["a", HTML_INJECTION, "c"]
    annotations = [
        replace(make_annotation(id, ("cat", CAT_BOX), (HTML_INJECTION, OTHER_BOX)), image=image)
        for id, image in zip(ids, images, strict=True)
    ]
    detections = Detections.of("cat", [3, 1, 2], [CAT_BOX, OTHER_BOX, CAT_BOX], ids)
    baseline, settings = detections.select(slice(1)), {"svm": {"c": HTML_INJECTION}}
    classes = ["cat", HTML_INJECTION, "emu"]
    return RunResults(
        HTML_INJECTION,
        HTML_INJECTION,
        2006,
        "test",
        "voc2010",
        classes,
        annotations,
        detections,
        baseline,
        settings,
    )


def find_table_rows(page, name):
    rows = lxml.html.fromstring(page).xpath("//tr[normalize-space(th)=$name]", name=name)
    return [[cell.text_content().strip() for cell in row.xpath("td")] for row in rows]


def test_page_has_the_metrics_and_the_galleries(run):
    page = render_page([run])
    metrics, confusion, costs = find_table_rows(page, "cat")
    assert metrics[:2] + metrics[4:] == ["0.667", "0.333"] * 3 + ["3"]
    assert confusion == ["2", "0", "0", "1"]
    assert costs == ["0.000"] * 5 + ["0.333"]
    assert find_table_rows(page, "emu")[0][0] == "–"
    captions = lxml.html.fromstring(page).xpath("//*[@class='gallery']//figcaption")
    assert [" ".join(caption.text_content().split()) for caption in captions] == [
        "cat rank 1 · a",
        f"cat wrong class rank 3 · {HTML_INJECTION}",
        f"cat {HTML_INJECTION}",
    ]


def test_published_rows_need_the_official_test_set_and_its_protocol(run, monkeypatch):
    voc2006_run = replace(run, protocol="voc2006")
    assert "TKK" not in render_page([voc2006_run])
    monkeypatch.setattr("esslocal.report.page.is_official_test_set", lambda annotations: True)
    assert find_table_rows(render_page([voc2006_run]), "TKK") == [["0.160", "–", "–"]]
    assert "TKK" not in render_page([run])


def test_runs_are_compared_only_on_the_same_test_set(run):
    worse = replace(run, name="worse", detections=run.baseline, settings={"svm": {"c": 1}})
    other = replace(run, name="other", annotations=run.annotations[:1], classes=["cat"])
    page = render_page([run, worse, other])
    worse_row, other_row = (find_table_rows(page, name)[0] for name in ("worse", "other"))
    assert (worse_row[3], worse_row[5], other_row[3]) == ("−0.167", "unknown", "–")
    assert page.count("cannot be compared") == 1


def test_seeds_of_the_same_settings_are_one_method(run):
    other_seed = replace(run, name="b", detections=run.baseline, settings={"seed": 1, "c": 1})
    page = render_page([replace(run, name="a", settings={"seed": 0, "c": 1}), other_seed])
    assert lxml.html.fromstring(page).xpath("count((//table)[1]/tbody/tr)") == 1
    assert "0.250 ± 0.118" in page


def test_error_counts_and_curves_reach_the_threshold_of_the_confusion_matrix(run):
    page = render_page([replace(run, threshold=5)])
    assert find_table_rows(page, "cat")[1] == ["0", "0", "0", "3"]
    assert find_table_rows(page, "Wrong classOn an object of another class")[0][:2] == ["0", "1"]
    marker, *curves = lxml.html.fromstring(page).xpath("//*[@class='curve']//polyline/@points")
    assert marker.split()[-1] == "200.0,100"
    assert [curve.split()[-1] for curve in curves] == ["200.0,100.0"] * 3


def test_three_detected_objects_have_a_wide_interval(run):
    detections = Detections.of("cat", [3, 1, 2], [CAT_BOX] * 3, run.detections.images)
    page = render_page([replace(run, detections=detections, classes=["cat"])])
    assert [find_table_rows(page, name)[0][3] for name in ("cat", "Mean")] == ["0.292 to 1.000"] * 2


def test_a_run_with_nothing_to_score_still_renders(run):
    no_detections = Detections.concatenate([])
    empty = replace(
        run, annotations=[], detections=no_detections, baseline=no_detections, settings={}
    )
    assert find_table_rows(render_page([empty, empty]), "Mean")[0][0] == "–"


def test_user_text_is_escaped_and_no_resource_is_loaded(run):
    page = render_page([run, run])
    tree = lxml.html.fromstring(page)
    assert not tree.xpath("//script")
    assert tree.xpath("//article/h1")[0].text == tree.xpath("//dd")[0].text == HTML_INJECTION
    assert all(link.startswith(("data:", "#")) for _, _, link, _ in tree.iterlinks())
    assert "://" not in page


def test_chromium_opens_the_page_with_a_silent_console(run, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    # The page's policy must block this script, which shows that the console is captured.
    page = write_file(tmp_path / "report.html", render_page([run, run]) + "<script>0</script>")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--enable-logging=stderr", "--dump-dom"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [chromium, *flags, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    process = subprocess.run(
        command, capture_output=True, encoding="utf-8", timeout=120, check=True
    )
    assert "Top false positives" in process.stdout
    (message,) = [line for line in process.stderr.splitlines() if "CONSOLE" in line]
    assert "inline script" in message


def test_non_voc_data_shows_the_detection_metrics_and_label_issues(run):
    extra = Detections.of("cat", [9], [60, 0, 70, 10], "a")
    other = replace(
        run, year=None, detections=Detections.concatenate([run.detections, extra]), threshold=2
    )
    page = render_page([other])
    metrics = find_table_rows(page, "cat")[0]
    assert metrics[:2] + metrics[5:] == ["3", "0.444", "0.667", "0.667", "0.667", "0.667", "+0.000"]
    assert "Total recall" not in page + render_page([other, other])
    assert "too small to trust" in page
    assert find_table_rows(page, "a") == [["cat", "60, 0, 70, 10", "cat", "9.000"]]
