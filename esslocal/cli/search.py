"""The `search` command, which runs the exact search on a score map or on weighted points."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from esslocal.cli.options import ANY_PATH, FILE_PATH, SHAPE_CHOICE
from esslocal.utils.errors import InputError, format_count

if TYPE_CHECKING:
    from esslocal.cli.search_options import QualityOptions
    from esslocal.search import Found, Quality


class NumberTuple(click.ParamType[tuple[Any, ...]]):
    """Numbers joined by `separator`: as many as `name` has parts, or any count if it ends `...`."""

    def __init__(self, name: str, separator: str = ",", item_type: type = float) -> None:
        self.name, self.separator, self.item_type = name, separator, item_type

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[Any, ...]:
        parts = str(value).lower().split(self.separator)
        with suppress(ValueError):
            if self.name.endswith("...") or len(parts) == len(self.name.split(self.separator)):
                return tuple(map(self.item_type, parts))
        raise click.BadParameter(f"{value!r} is not of the form {self.name}", ctx, param)


_SIZE_TYPE = NumberTuple("WxH", "x", int)
_GAUSSIAN_TYPE = NumberTuple("MEAN,SD")
_LIST_TYPE = NumberTuple("A,B,...")
_SCORE_NAMES = "sum", "probability", "density", "binary", "intersection", "chi2", "exp-chi2"


@click.command()
@click.argument("map_paths", metavar="[MAP.npy]...", type=FILE_PATH, nargs=-1)
@click.option(
    "--points",
    "points_paths",
    type=FILE_PATH,
    multiple=True,
    help="Lines of X Y WORD, all 0-based. Repeat it for several files.",
)
@click.option(
    "--weights",
    "weights_path",
    type=FILE_PATH,
    help="A weight per visual word, in one block per pyramid cell.",
)
@click.option("--size", type=_SIZE_TYPE, help="The size of the image that contains --points.")
@click.option(
    "--levels", type=click.IntRange(1, 8), default=1, help="Levels of the spatial pyramid."
)
@click.option("--level-weights", type=_LIST_TYPE, help="A weight per pyramid level.")
@click.option(
    "--score",
    type=click.Choice(_SCORE_NAMES),
    default="sum",
    help="The quality function to maximize. The last three take --weights as reference histograms.",
)
@click.option("--coefficients", type=_LIST_TYPE, help="A coefficient per reference histogram.")
@click.option("--gamma", default=1.0, help="For exp-chi2: the scale of the distance.")
@click.option("--power", default=1.0, help="For density: the exponent of the area.")
@click.option("--base-rate", default=0.5, help="For probability: the object's prior in the map.")
@click.option(
    "--patterns", "patterns_path", type=FILE_PATH, help="Add itemsets and graphs from a JSON file."
)
@click.option("--shape", type=SHAPE_CHOICE, default="box")
@click.option("--angles", type=_LIST_TYPE, help="For rotated, in degrees.  [default: every 15]")
@click.option("--mask", "mask_path", type=FILE_PATH, help="For mask: a 2-D .npy array.")
@click.option(
    "--ring",
    "ring_path",
    type=FILE_PATH,
    help="Add a context ring, scored by a second map or a second weights file.",
)
@click.option("--theta", default=2**-0.5, help="The ring's width, as a fraction of the box.")
@click.option(
    "--aspect",
    type=_GAUSSIAN_TYPE,
    help="Log-normal prior on width over height: its geometric mean, and the SD of its logarithm.",
)
@click.option("--area", type=_GAUSSIAN_TYPE, help="Log-normal prior on the area, as for --aspect.")
@click.option("--x", type=_GAUSSIAN_TYPE, help="Gaussian prior on the centre's x.")
@click.option("--y", type=_GAUSSIAN_TYPE, help="Gaussian prior on the centre's y.")
@click.option("--prior-weight", type=float, help="The weight of the priors.")
@click.option("--min-size", type=_SIZE_TYPE)
@click.option("--max-size", type=_SIZE_TYPE)
@click.option("--min-aspect", type=float, help="Forbid a box whose width over height is less.")
@click.option("--max-aspect", type=float, help="Forbid a box whose width over height is more.")
@click.option(
    "--truth",
    "gt_boxes",
    type=NumberTuple("L,T,R,B"),
    multiple=True,
    help="Add the loss 1 - IoU with respect to this ground-truth box.",
)
@click.option(
    "--boxes",
    "box_count",
    type=click.IntRange(min=1),
    default=1,
    help="The number of boxes. Each box's evidence is removed before the next search.",
)
@click.option(
    "--max-overlap",
    "max_iou",
    type=float,
    help="Instead of removing evidence, require an IoU below this with every earlier box.",
)
@click.option(
    "--threshold",
    type=float,
    help="Stop when the score is at most this.  [default: 0, after the first box]",
)
@click.option(
    "--seconds", type=click.FloatRange(min=0), default=math.inf, help="A time budget per box."
)
@click.option(
    "--steps", type=click.FloatRange(min=0), default=math.inf, help="A step budget per box."
)
@click.option(
    "--method",
    type=click.Choice(["rows", "ess", "scan"]),
    default="rows",
    help="For a plain sum: the fastest search (rows), branch and bound (ess, Algorithm 2) or "
    "exhaustive search (scan, Algorithm 1).",
)
@click.option("--format", "output_format", type=click.Choice(["ess", "json"]), default="ess")
@click.option(
    "--draw", "draw_path", type=ANY_PATH, help="Draw the result, to a .png or into a directory."
)
def search(
    map_paths: tuple[Path, ...],
    points_paths: tuple[Path, ...],
    box_count: int,
    max_iou: float | None,
    threshold: float | None,
    seconds: float,
    steps: float,
    method: Any,
    output_format: str,
    draw_path: Path | None,
    **quality_arguments: Any,
) -> None:
    """Find the best-scoring box in a 2-D array, or among weighted points.

    Give several files, or a (maps, height, width) stack, to search each map. Every result then ends
    with its FILE or FILE[INDEX], or in JSON has the keys `file` and `index`.

    \b
    Examples:
      esslocal search map.npy --boxes 3 --format json
      esslocal search stack.npy more/*.npy --min-aspect 0.5 --max-aspect 2
      esslocal search map.npy --shape circle --min-size 9x9 --draw cells.png
      esslocal search --points cow.clst --weights cow.weight --size 368x272
    """
    from esslocal.cli.search_options import QualityOptions
    from esslocal.formats.search_inputs.ess import format_box
    from esslocal.search import Budget, several

    first_map, first_points = (next(iter(paths), None) for paths in (map_paths, points_paths))
    shared_options = QualityOptions(first_map, first_points, **quality_arguments)
    paths, budget = map_paths or points_paths, Budget(seconds, steps)
    rows, errors, searched_count = [], list[tuple[str, str]](), 0
    for options in _iter_readable_inputs(shared_options, paths, errors):
        is_batch = len(paths) > 1 or options.map_index is not None
        prefix = f"{options.input_name}: " * is_batch
        try:
            quality = options.build_quality()
            results = list(several(quality, box_count, threshold, max_iou, budget, method))
        except InputError as error:
            errors.append((prefix, str(error)))
            continue
        searched_count += 1
        for result in results:
            if output_format == "json":
                source = {"file": str(options.input_path), "index": options.map_index}
                row = _to_json(result, options.shape, min(budget) < math.inf)
                rows.append(row | source if is_batch else row)
            else:
                suffix = f" {options.input_name}" * is_batch
                click.echo(format_box(result.score, result.bounds()) + suffix)
        if not results:
            click.echo(f"{prefix}no box scores above {threshold or 0:g}", err=True)
        if gap := max((result.gap for result in results), default=0):
            message = f"the budget ran out; another box may score up to {gap:.6g} more"
            click.echo(prefix + message, err=True)
        if draw_path:
            _draw_results(draw_path, options, is_batch, quality, results)
    if not searched_count and len({message for _, message in errors}) == 1:
        raise InputError(errors[0][1])  # Such as an invalid option, which fails for every input.
    if output_format == "json":
        click.echo(json.dumps(rows))
    for prefix, message in errors:
        click.echo(f"skipped {prefix}{message.removeprefix(prefix)}", err=True)
    if errors:
        raise click.ClickException(f"finished, but skipped {format_count(len(errors), 'input')}")


def _iter_readable_inputs(
    options: QualityOptions, paths: Sequence[Path], errors: list[tuple[str, str]]
) -> Iterator[QualityOptions]:
    """Yield the options of each map or points file. Errors go to `errors`, with an empty prefix."""
    for path in paths:
        try:
            yield from options.iter_inputs(path)
        except InputError as error:
            errors.append(("", str(error)))


def _to_json(result: Found, shape: str, has_budget: bool) -> dict[str, Any]:
    from esslocal.boxes import Shape

    left, top, right, bottom = result.box
    centre, size = ((left + right) / 2, (top + bottom) / 2), (right - left, bottom - top)
    shape_fields = {} if shape == "box" else Shape(shape, centre, size, result.angle).as_json()
    gap_field = {"gap": result.gap} if has_budget else {}
    return {"score": result.score, "box": result.bounds()} | shape_fields | gap_field


def _draw_results(
    path: Path, options: QualityOptions, is_batch: bool, quality: Quality, results: list[Found]
) -> None:
    """Draw the results on their map, as the image file `path` or in the directory `path`.

    If `is_batch`, the file's name ends with the input's stem and index.
    """
    from esslocal.report.overlay import draw_map, save_image
    from esslocal.utils.file_names import UniquePathAllocator

    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        path /= "search.png"
    name_parts = (options.input_path.stem, options.map_index) if is_batch else ()
    stem = "_".join(str(part) for part in (path.stem, *name_parts) if part is not None)
    path = UniquePathAllocator(path.parent).allocate_path(stem, path.suffix)
    outlines = [outline for result in results for outline in quality.get_outlines(result)]
    save_image(path, draw_map(options.to_score_map(), outlines))
    click.echo(f"drew {path}", err=True)
