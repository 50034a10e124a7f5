import pytest

from esslocal.datasets.dataset import open_dataset
from esslocal.utils import limits
from esslocal.utils.errors import InputError
from tests.formats.samples import make_voc_xml, summarize_annotations, write_file

CAT_XML = make_voc_xml([("cat", (0, 1, 30, 40))])


def read_annotations(root, content):
    write_file(root / "Annotations/a.xml", content)
    return open_dataset(root).read("all")


def test_nonstandard_xml_is_read(tmp_path):
    annotations = read_annotations(
        tmp_path,
        """<annotation xmlns="urn:tool"><object>
          <part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>
          <bndbox><ymax>2</ymax><xmax> 273.0 </xmax><ymin>45.7</ymin><xmin>0</xmin></bndbox>
          <!-- checked --><difficult>True</difficult><name>person</name>
        </object><size><width>0</width><height>0</height></size></annotation>""",
    )
    assert summarize_annotations(annotations) == {"a": [("person", (-1, 1, 273, 45.7))]}
    assert (annotations[0].size, annotations[0].difficult.tolist()) == (None, [True])


@pytest.mark.parametrize(
    ("declared", "encoding"), [("GBK", "gbk"), ("", "utf-8-sig"), ("UTF-16", "utf-16")]
)
def test_declared_encodings_and_boms_are_supported(tmp_path, declared, encoding):
    declaration = declared and f'<?xml version="1.0" encoding="{declared}"?>'
    assert read_annotations(
        tmp_path, (declaration + CAT_XML.replace("cat", "猫")).encode(encoding)
    )[0].labels == ("猫",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CAT_XML.replace("cat", "汽车").encode("gbk"), "UTF-8"),
        (CAT_XML[:-20], "not well-formed"),
        ("", "not well-formed"),
        ("<annotations/>", "not a VOC"),
        (CAT_XML.replace(">30<", ">3,5<"), "line 2: <xmax> is '3,5'"),
        (CAT_XML.replace(">30<", ">nan<"), "<xmax> is 'nan'"),
        (CAT_XML.replace("<xmax>30</xmax>", ""), "<xmax> is missing"),
        (CAT_XML.replace("cat", " "), "class name"),
        (CAT_XML.replace("</bndbox>", "</bndbox><bndbox/>"), "more than one <bndbox>"),
        (CAT_XML.replace("</name>", "</name><difficult>often</difficult>"), "0 or 1"),
        ('<!DOCTYPE a [<!ENTITY e "cat">]>' + CAT_XML.replace("cat", "&e;"), "entities"),
        ('<!DOCTYPE a [<!ENTITY e SYSTEM "x.txt">]>' + CAT_XML.replace("cat", "&e;"), "entities"),
    ],
)
def test_invalid_xml_reports_the_file_and_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"a\.xml.*{message}"):
        read_annotations(tmp_path, content)


def test_oversized_file_is_rejected(tmp_path):
    with pytest.raises(InputError, match="limit of 8 MB"):
        read_annotations(tmp_path, bytes(limits.MAX_ANNOTATION_BYTES + 1))


@pytest.mark.parametrize(
    "shape",
    [
        "<bndbox><xmin>41</xmin><ymin>51</ymin><xmax>120</xmax><ymax>70</ymax></bndbox><attributes>"
        "<attribute><name>rotation</name><value>270.0</value></attribute></attributes>",
        "<robndbox><cx>80</cx><cy>60</cy><w>80</w><h>20</h><angle>1.570796327</angle></robndbox>",
    ],
)
def test_rotated_box_gives_its_bounding_box(tmp_path, shape):
    content = f"<annotation><object><name>cat</name>{shape}</object></annotation>"
    assert summarize_annotations(read_annotations(tmp_path, content)) == {
        "a": [("cat", (70, 20, 90, 100))]
    }
