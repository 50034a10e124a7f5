import tarfile

import numpy as np

from esslocal.datasets.dataset import open_dataset
from esslocal.report.published import is_official_test_set, load_published
from tests.commands import run_cli


def test_rows_are_restricted_to_the_requested_classes():
    tables = load_published()
    assert tables["table3"].select_classes(["Cow", "emu"]) == {
        "total recall": [0.337, None],
        "total precision": [0.619, None],
    }
    assert len(tables["table2"].rows) == 12
    assert list(tables["table2"].select_classes(["dog"])) == [
        "Cambridge",
        "TKK",
        "bag of visual words + MSL",
    ]
    assert tables["talk"].rows["learned"]["dog"] == 0.332


def test_published_rows_need_the_whole_official_test_set(shared, tmp_path):
    with tarfile.open(shared / "voc2006/annotations.tar.xz") as archive:
        archive.extractall(tmp_path)
    annotations = open_dataset(tmp_path / "VOC2006").read("test")
    assert is_official_test_set(annotations)
    assert not is_official_test_set(annotations[1:])
    emptied = annotations[0].select(np.zeros(len(annotations[0].labels), bool))
    assert not is_official_test_set([emptied, *annotations[1:]])

    results = tmp_path / "comp3_det_test_cat.txt"
    results.write_text(f"{annotations[0].id} 1 1 1 9 9\n")
    arguments = "evaluate", "--dataset", tmp_path / "VOC2006", "--results", results
    assert "MSL" in run_cli(*arguments).stdout
    (tmp_path / "VOC2006/ImageSets/test.txt").write_text(annotations[0].id)
    assert "MSL" not in run_cli(*arguments).stdout
