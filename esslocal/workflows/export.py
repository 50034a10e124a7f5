"""ONNX export of a model file, verified on given images or on those of the model's run."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from esslocal.formats.model_onnx import is_own_output
from esslocal.images.decoding import find_images
from esslocal.model import load_model
from esslocal.pipeline.export import export_onnx
from esslocal.pipeline.plan import load_saved_plan
from esslocal.samples import ImageSource
from esslocal.utils.errors import InputError
from esslocal.utils.overwrite import check_output


def export_model_file(
    model_path: Path, output_path: Path, image_paths: Sequence[Path], *, quantize: bool, force: bool
) -> None:
    """Export the model at `model_path` to `output_path`, as `export_onnx` does.

    `image_paths` are files or directories. If there are none, the images of the work directory
    that contains the model are used. `force` allows replacing a file that esslocal did not export.
    """
    check_output(output_path, force, [model_path], is_own_output)
    images: Sequence[ImageSource] = find_images(image_paths)
    if not images:
        with suppress(InputError):  # The model is outside a run, or the run's dataset has moved.
            plan = load_saved_plan(model_path.parent)
            images = [sample.source for sample in plan.test_samples or plan.train_samples]
    export_onnx(load_model(model_path, "cpu"), output_path, images, quantize)
