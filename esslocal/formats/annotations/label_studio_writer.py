"""Writing Label Studio tasks with predictions. Coordinates are percentages of the image size."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

from esslocal.formats.annotations.class_names import casefold_label
from esslocal.formats.annotations.label_studio import (
    find_image_url,
    list_flattened_results,
    read_tasks,
)
from esslocal.formats.annotations.listings import ImageDetections
from esslocal.formats.annotations.records import Corners, JsonObject

_LOCAL_FILE_URL_PREFIX = "/data/local-files/?d="
_SHAPE_TYPES = ("rectangle", "polygon", "ellipse")
"""The control types that can show a box, in order of preference. Each has a `labels` variant."""

_Controls = list[dict[str, str]]
"""The `from_name`, `to_name` and `type` of a region's shape, then of its label if separate."""
_DEFAULT_CONTROLS = [{"from_name": "label", "to_name": "image", "type": "rectanglelabels"}]


def format_tasks(records: Iterable[ImageDetections], export_path: Path | None) -> bytes:
    """Return tasks with `records` as predictions, for the project that wrote `export_path`.

    Each class uses the controls that it has in that export. Each image is referenced as a local
    file, by its name.
    """
    exported_tasks = read_tasks(export_path) if export_path else []
    image_key = find_image_url(exported_tasks[0])[0] if exported_tasks else "image"
    regions = [region for task in exported_tasks for region in _iter_regions(task, image_key)]
    regions.sort(key=lambda region: _SHAPE_TYPES.index(_get_shape_type(region[1][0]["type"])))
    controls_by_label = dict(reversed(regions))
    default_controls = regions[0][1] if regions else _DEFAULT_CONTROLS
    tasks = []
    for name, (width, height), detections, *_ in records:
        results = []
        for index, (label, score, box, _) in enumerate(detections):
            controls = controls_by_label.get(casefold_label(label), default_controls)
            shape = _make_shape(controls[0]["type"], box, 100 / width, 100 / height)
            results += [
                control
                | {"id": f"box{index}", "score": score}
                | {"original_width": width, "original_height": height, "image_rotation": 0}
                | {
                    "value": shape | {control["type"]: [label]}
                    if control is controls[-1]
                    else shape
                }
                for control in controls
            ]
        data = {image_key: _LOCAL_FILE_URL_PREFIX + quote(name)}
        predictions = [{"model_version": "esslocal", "result": results}]
        tasks.append({"data": data, "predictions": predictions})
    return json.dumps(tasks, indent=1).encode() + b"\n"


def _iter_regions(task: JsonObject, image_key: str) -> Iterator[tuple[str, _Controls]]:
    """Yield the case-folded label and the controls of each labelled region of `task`."""
    result_lists = [list_flattened_results(task)]
    if "data" in task:
        items = (task.get(key) or () for key in ("annotations", "completions", "predictions"))
        result_lists = [
            item.get("result") or [] for group in items for item in group if isinstance(item, dict)
        ]
    for results in result_lists:
        regions = defaultdict(list)
        for result in results:
            if isinstance(value := result.get("value"), dict):
                # JSON-MIN has no ids, but a shape and its separate label have equal coordinates.
                coordinates = [value.get(key) for key in ("x", "y", "width", "height", "points")]
                regions[str(result.get("id", coordinates))].append(result)
        for region in regions.values():
            controls = {}
            labels: list[object] = []
            for result in region:
                control_type = _infer_control_type(result["value"])
                labels += result["value"].get(control_type) or ()
                controls[control_type] = {
                    "from_name": result.get("from_name", "label"),
                    "to_name": result.get("to_name", image_key),  # JSON-MIN does not record it.
                    "type": control_type,
                }
            for shape_type in _SHAPE_TYPES:
                for types in ([f"{shape_type}labels"], [shape_type, "labels"]):
                    if labels and controls.keys() >= set(types):
                        yield casefold_label(str(labels[0])), [controls[key] for key in types]


def _infer_control_type(value: JsonObject) -> str:
    """Return the type of the control that wrote a result's `value`, which JSON-MIN omits."""
    if label_key := next((key for key in value if key.endswith("labels")), None):
        return label_key
    if value.keys() & {"choices", "text", "rating", "number", "taxonomy", "datetime"}:
        return ""  # A per-region attribute repeats the coordinates of its shape.
    shape_keys = zip(_SHAPE_TYPES, ("height", "points", "radiusX"), strict=True)
    return next((shape_type for shape_type, key in shape_keys if key in value), "")


def _get_shape_type(control_type: str) -> str:
    return control_type.removesuffix("labels")


def _make_shape(control_type: str, box: Corners, scale_x: float, scale_y: float) -> JsonObject:
    left, right = box[0] * scale_x, box[2] * scale_x
    top, bottom = box[1] * scale_y, box[3] * scale_y
    width, height = right - left, bottom - top
    shapes: dict[str, JsonObject] = {
        "rectangle": {"x": left, "y": top, "width": width, "height": height, "rotation": 0},
        "polygon": {"points": [[left, top], [right, top], [right, bottom], [left, bottom]]},
        "ellipse": {"x": left + width / 2, "y": top + height / 2, "rotation": 0}
        | {"radiusX": width / 2, "radiusY": height / 2},
    }
    return shapes[_get_shape_type(control_type)]
