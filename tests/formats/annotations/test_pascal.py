import pytest

from esslocal.datasets.dataset import open_dataset
from esslocal.utils.errors import InputError
from tests.formats.samples import make_pascal_text, summarize_annotations, write_file

SAMPLE_BOX = (4, 5, 30, 40)


def read_annotations(root, content):
    write_file(root / "Annotation/a.txt", content)
    return open_dataset(root).read("all")


def test_view_and_flag_suffixes_are_not_part_of_the_class(tmp_path):
    labels = ["catLeftTruncDifficult", "null_annotated", "busRear", "personWalking"]
    (annotation,) = read_annotations(
        tmp_path, make_pascal_text([(label, SAMPLE_BOX) for label in labels])
    )
    assert annotation.labels == ("cat", "bus", "personWalking")
    assert annotation.difficult.tolist() == [True, False, False]


def test_inria_is_zero_based_and_latin_1(tmp_path):
    header = 'Database : "Rhône-Alpes"\n# Top left pixel co-ordinates : (0, 0)\n'
    annotations = read_annotations(
        tmp_path, (header + make_pascal_text([("person", SAMPLE_BOX)])).encode("latin-1")
    )
    assert summarize_annotations(annotations) == {"a": [("person", (5, 6, 31, 41))]}


@pytest.mark.parametrize("line_count", [4, 5])
def test_truncated_file_is_rejected(tmp_path, line_count):
    content = "\n".join(make_pascal_text([("cat", SAMPLE_BOX)] * 2).splitlines()[:line_count])
    with pytest.raises(InputError, match=r"a\.txt: declares 2 objects"):
        read_annotations(tmp_path, content)
