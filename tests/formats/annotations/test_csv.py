import pytest
from PIL import Image

from esslocal.boxes import Detections
from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.external_results import read_results
from esslocal.formats.annotations.csv import format_rows
from esslocal.formats.annotations.listings import ImageDetections
from esslocal.utils.errors import InputError
from tests.formats.samples import IMAGE_SIZE, summarize_annotations, write_file, write_image

HEADER = "filename,class,xmin,ymin,xmax,ymax"
BOX = (10, 20, 40, 30)
NORMALIZED_BOX = "0.103093,0.327869,0.412371,0.491803"


def open_table(root, content):
    for number in range(1, 6):
        write_image(root / f"{number}.png", number)
    write_file(root / "boxes.csv", content)
    return open_dataset(root)


@pytest.mark.parametrize(
    "content",
    [
        "id,name,label,xmin,ymin,xmax,ymax\n1,2.png,cat,10,20,40,30",
        "id,photo,label,xmin,ymin,xmax,ymax\n1,2.png,cat,10,20,40,30",
        "image_id,name,label,xmin,ymin,xmax,ymax\n1,2.png,cat,10,20,40,30",
        "id,name,xmin,ymin,xmax,ymax\n2,cat,10,20,40,30",
        "file,class,x1,y1,x2,y2,x3,y3,x4,y4\n2.png,cat,15,20,40,25,35,30,10,25",
        "file,class,x0,y0,x1,y1,x2,y2,x3,y3\n2.png,cat,15,20,40,25,35,30,10,25",
        "file,class,x0,y0,x1,y1,width,height\n2.png,cat,10,20,40,30,97,61",
        "file,width,height,species,x,y,box_w,box_h\n2.png,97,61,cat,10,20,30,10",
        "file,class,cx,cy,w,h,angle\n2.png,cat,25,25,10,30,90",
        "file,class,cx,cy,w,h,angle_rad\n2.png,cat,25,25,10,30,1.57079632679",
        "file,class,x,y,w,h,rotation\n2.png,cat,10,20,30,10,0",
        f"{HEADER},width,height\n2.png,cat,10,20,40,30,30,10",
        f'{HEADER},notes\n2.png,cat,10,20,40,30,"small, grey\nand ""blurred"""',
    ],
)
def test_columns_are_identified(tmp_path, content):
    dataset = open_table(tmp_path, content)
    (annotation,) = dataset.read("all")
    assert summarize_annotations([annotation]) == {"2": [("cat", BOX)]}
    assert annotation.size in (None, IMAGE_SIZE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,x,y,width,height,dx,dy\n2.png,10,20,97,61,30,10", "'width' and 'height' hold"),
        (f"{HEADER}\n1.png,cat,{NORMALIZED_BOX}\n2.png,cat,1,2,9,9", "line 2 is in.*line 3"),
        (
            "file,cx,cy,w,h\n" + "".join(f"{n}.png,0.{n},0.{n},9,9\n" for n in range(1, 6)),
            "column 'cx' is in.*column 'w'",
        ),
        (
            "id,frame,x,y,w,h\n" + "".join(f"{n},{6 - n},9,9,9,9\n" for n in range(1, 6)),
            "'id' or column 'frame'",
        ),
        ("file,cx,cy,w,h,theta\n2.png,25,25,10,30,1.5", "'theta' may be in degrees"),
        ("file,x,y,w,h,rotation\n2.png,25,25,10,30,45", "'rotation' rotates"),
        (f"{HEADER},iscrowd\n2.png,cat,1,2,9,9,maybe", "line 2.*crowd flag"),
        (f'{HEADER},notes\n1.png,cat,1,2,9,9,"big\n2.png', "line 2.*quotes"),
        (f'{HEADER},notes\n1.png,cat,1,2,9,9,"big\n2.png,cat,1,2,9,9,5"\n', "line 2.*quotes"),
        (f'{HEADER}\n1.png,"cat,1,2,9,9\n2.png,dog",1,2,9,9\n', "line 2.*quotes"),
        (f'{HEADER}\n"1.png,cat,1,2,9,9\n' + "2.png,cat,1,2,9,9\n" * 8000, "line 2.*quotes"),
    ],
    ids=lambda value: value[:50],
)
def test_ambiguous_tables_are_rejected(tmp_path, content, message):
    with pytest.raises(InputError, match=f"boxes.csv.*{message}"):
        open_table(tmp_path, content)


def test_unused_columns_are_reported_unless_empty_or_metadata(tmp_path):
    content = f"{HEADER},kind,angle,x,occluded,extra\n2.png,cat,1,2,9,9,tabby,30,4,1,"
    (warning,) = open_table(tmp_path, content).source.warnings
    assert "columns not read: 'kind', 'angle', 'x'." in warning


def test_labels_of_a_missing_image_do_not_go_to_another_directory(tmp_path):
    for name in ("cam1/b.png", "cam2/a.png"):
        write_image(tmp_path / name)
    write_file(tmp_path / "boxes.csv", f"{HEADER}\ncam1/a.png,cat,1,2,9,9\ncam1/b.png,cat,1,2,9,9")
    images = [annotation.image for annotation in open_dataset(tmp_path).read("all")]
    assert images == [None, tmp_path / "cam1/b.png"]


def test_machine_ids_group_flags_and_constant_confidence(tmp_path):
    write_file(tmp_path / "class-descriptions.csv", "/m/1,Cat\n/m/2,Bat\n/m/3,bat\n")
    dataset = open_table(
        tmp_path,
        "ImageID,Source,LabelName,Confidence,XMin,YMin,XMax,YMax,IsOccluded,IsGroupOf,XClick1X\n"
        f"2,xclick,/m/1,1,{NORMALIZED_BOX},0,-1,0.2\n2,xclick,/m/2,1,{NORMALIZED_BOX},0,1,0.2",
    )
    (annotation,) = annotations = dataset.read("all")
    assert summarize_annotations(annotations) == {"2": [("Cat", BOX), ("Bat (/m/2)", BOX)]}
    assert (annotation.crowd.tolist(), dataset.source.warnings) == ([False, True], [])
    content = f"ImageID,LabelName,Score,XMin,YMin,XMax,YMax\n2,/m/1,0.5,{NORMALIZED_BOX}"
    path = write_file(tmp_path / "results.csv", content)
    assert [*read_results(path, "all", dataset, annotations)[0]] == [("Cat", 0.5, BOX, "2")]


@pytest.mark.parametrize(
    "content",
    [
        f"{HEADER},confidence\n2.png,cat,{NORMALIZED_BOX},1",
        "id,name,label,x1,y1,x2,y2,x3,y3,x4,y4\n1,2.png,cat,15,20,40,25,35,30,10,25",
        "file;class;cx;cy;w;h\n2.png;cat;0,257732;0,409836;0,309278;0,163934",
        "file,class,x0,y0,x1,y1\n2.png,cat,10,20,40,30",
        "file,class,cx,cy,w,h,angle\n2.png,cat,25,25,10,30,90",
    ],
)
def test_written_rows_use_the_columns_and_units_of_copied_rows(tmp_path, content):
    template = write_file(tmp_path / "boxes.csv", content)
    record = ImageDetections("3.png", IMAGE_SIZE, Detections.of("dog", [1], [BOX]))
    written = format_rows([record], template, {template: {"2.png": frozenset()}})
    annotations = open_table(tmp_path, written).read("all")
    assert summarize_annotations(annotations) == {"2": [("cat", BOX)], "3": [("dog", BOX)]}


def open_large_image_table(root, content):
    Image.new("L", (640, 480)).save(root / "a.png")
    write_file(root / "boxes.csv", content)
    return open_dataset(root)


@pytest.mark.parametrize(
    "content",
    [
        "file,class,xmin (%),ymin (%),xmax (%),ymax (%)\na.png,cat,12.5,25,75,50",
        "file,class,left_pct,top_pct,width_pct,height_pct\na.png,cat,12.5,25,62.5,25",
        "file;class;xmin;ymin;xmax;ymax\na.png;cat;12,5 %;25 %;75%;50%",
    ],
)
def test_percentages_are_read_and_written(tmp_path, content):
    (image,) = open_large_image_table(tmp_path, content).read("all")
    assert image.boxes.tolist() == [[80, 120, 480, 240]]
    record = ImageDetections("a.png", (640, 480), Detections.of("dog", [1], image.boxes))
    path = tmp_path / "boxes.csv"
    path.write_bytes(format_rows([record], path, {path: {"a.png": frozenset()}}))
    assert open_dataset(tmp_path).read("all")[0].boxes.tolist() == [[80, 120, 480, 240]] * 2


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["12.4,25,75.2,50", "3,4,20,30"], "may be percentages.*xmin_percent or xmin_px"),
        ([f"{n},{n},{n + 30},{n + 20}" for n in range(0, 70, 15)], "may be percentages"),
        (["10%,20%,40%,30%", "10,20,40,30"], "line 3.*other coordinates are in percent"),
        (["10%,20%,400%,30%"], "line 2.*from 0 to 100"),
    ],
)
def test_ambiguous_percentages_are_rejected(tmp_path, rows, message):
    content = "\n".join([HEADER, *(f"a.png,cat,{row}" for row in rows)])
    with pytest.raises(InputError, match=message):
        open_large_image_table(tmp_path, content).read("all")


@pytest.mark.parametrize(("suffix", "left"), [("_px", 12.4), ("", 12)])
def test_small_pixel_coordinates_are_read(tmp_path, suffix, left):
    content = f"file,xmin{suffix},ymin,xmax,ymax\na.png,{left},25,75,50\na.png,3,4,20,30"
    (image,) = open_large_image_table(tmp_path, content).read("all")
    assert image.boxes.tolist() == [[left, 25, 75, 50], [3, 4, 20, 30]]
