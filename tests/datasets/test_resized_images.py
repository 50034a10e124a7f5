from PIL import Image

from esslocal.datasets.dataset import open_dataset

LABEL_XML = """<annotation><size><width>40</width><height>20</height></size><object><name>a</name>
<bndbox><xmin>21</xmin><ymin>11</ymin><xmax>40</xmax><ymax>20</ymax></bndbox></object></annotation>"""


def test_one_resized_image_among_many_has_its_box_scaled(tmp_path):
    (directory := tmp_path / "train").mkdir()
    for index in range(200):
        Image.new("L", (20, 10) if index == 1 else (40, 20)).save(directory / f"{index:03}.png")
        (directory / f"{index:03}.xml").write_text(LABEL_XML)
    (tmp_path / "val").mkdir()
    Image.new("L", (40, 20), 255).save(tmp_path / "val/a.png")
    (tmp_path / "val/a.xml").write_text(LABEL_XML)
    boxes = [image.boxes.tolist() for image in open_dataset(tmp_path).read("train")]
    assert boxes.pop(1) == [[10, 5, 20, 10]]
    assert boxes == [[[20, 10, 40, 20]]] * 199
