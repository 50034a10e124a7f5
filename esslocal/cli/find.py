"""The `find` command, which searches a collection for the boxes most similar to an example."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import batched, groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from esslocal.cli import options
from esslocal.cli.prelabel import DRAFT_FORMATS

if TYPE_CHECKING:
    from esslocal.workflows.find import ImageBox


def _parse_examples(
    context: click.Context, option: click.Parameter, values: Sequence[tuple[Path, str]]
) -> list[ImageBox]:
    return [(image, _parse_box(text)) for image, text in values]


def _parse_box(text: str) -> list[float]:
    try:
        left, top, right, bottom = map(float, text.strip("()[] ").split(","))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a box, such as 40,25,310,200") from None
    return [left, top, right, bottom]


_example_option = partial(
    click.option,
    type=(options.FILE_PATH, str),
    metavar="IMAGE L,T,R,B",
    multiple=True,
    callback=_parse_examples,
)


def _parse_hits(
    context: click.Context, option: click.Parameter, values: Sequence[tuple[Path, str]]
) -> list[tuple[Path, list[range]]]:
    return [(sheet_path, _parse_numbers(text)) for sheet_path, text in values]


def _parse_numbers(text: str) -> list[range]:
    ranges = []
    for item in re.split(r"[,\s]+", text.strip(", ")):
        match = re.fullmatch(r"#?(\d{1,9})(?:-(\d{1,9}))?", item)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise click.BadParameter(f"{text!r} is not a list of hit numbers, such as 3,7,10-12")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges


_hits_option = partial(_example_option, metavar="SHEET N,N", callback=_parse_hits)


class _FindCommand(click.Command):
    """Pairs `--name` with `--like` by position, which Click does not pass to a callback."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, parameters = self.make_parser(ctx).parse_args(list(args))
        remaining_args = super().parse_args(ctx, args)
        if not ctx.resilient_parsing:
            order = [option.name for option in parameters if option.name in ("positives", "labels")]
            names = ctx.params["labels"]
            ctx.params["hit_label"] = names[0] if len(names) == 1 else None
            has_hit_label = len(names) == 1 and ctx.params["positive_hits"]
            if names and not (ctx.params["positives"] or has_hit_label):
                raise click.UsageError(
                    "--name is the class of --like; with --examples, use --classes"
                )
            ctx.params["labels"] = _assign_labels(order, names)
        return remaining_args


def _assign_labels(option_order: Sequence[str], names: Sequence[str]) -> list[str | None]:
    """Return the class of each `--like`, given the values of `--name` and the order of both.

    With no name every class is None, and a single name applies to every `--like`. Otherwise each
    run of `--like` takes the adjacent run of names: one name for all of its examples, or one each.
    """
    like_count = option_order.count("positives")
    if not all(map(str.strip, names)):
        raise click.UsageError("--name must not be empty")
    if len(names) <= 1:
        return [names[0] if names else None] * like_count
    labels, remaining_names = list[str | None](), iter(names)
    runs = [(option, len([*run])) for option, run in groupby(option_order)]
    for counts in map(dict, batched(runs, 2, strict=False)):
        example_count, name_count = counts.get("positives", 0), counts.get("labels", 0)
        if not example_count or name_count not in (1, example_count):
            raise click.UsageError(
                f"cannot tell which of the {like_count} --like each --name ({', '.join(names)}) "
                "belongs to; put each name after its examples: --like A L,T,R,B --name X "
                "--like B L,T,R,B --name Y"
            )
        labels += [*islice(remaining_names, name_count)] * (example_count // name_count)
    return labels


@click.command(cls=_FindCommand)
@click.argument("collection", type=options.ANY_PATH, nargs=-1, required=True)
@_example_option(
    "--like", "positives", help="A positive example: its left, top, right and bottom in pixels."
)
@_example_option("--unlike", "negatives", help="A negative example: something not to find.")
@_hits_option(
    "--like-hits",
    "positive_hits",
    help="Further positive examples: hits of an earlier search, by their numbers on its sheet.",
)
@_hits_option("--unlike-hits", "negative_hits", help="Likewise, negative examples.")
@click.option(
    "--name",
    "labels",
    multiple=True,
    help="The class of the --like before it. Repeat both for several classes.  [default: object]",
)
@click.option(
    "--examples",
    "dataset_path",
    type=options.ANY_PATH,
    help="A labelled dataset, whose boxes are positive examples of their classes.",
)
@click.option("--classes", metavar="A,B", default="", help="Use only these classes of --examples.")
@click.option(
    "--top",
    "top_k",
    type=click.IntRange(min=1),
    default=20,
    show_default=True,
    help="The maximum number of boxes per class.",
)
@options.make_min_score_option("The score threshold.", 0.0)
@options.output_options
@click.option(
    "--draw",
    "draw_directory",
    type=options.DIRECTORY_PATH,
    help="Draw the boxes and a contact sheet, into this directory.",
)
@click.option(
    "--sheet",
    "sheet_path",
    type=options.FILE_PATH,
    help="Draw the contact sheet of numbered hits, as this .jpg or .png file.",
)
@click.option(
    "--drafts",
    "with_drafts",
    is_flag=True,
    help="Also write the boxes into COLLECTION, as drafts (pre-annotations).",
)
@click.option(
    "--drafts-format",
    type=click.Choice(DRAFT_FORMATS),
    help="[default: that of the existing labels, else voc]",
)
@options.add_class_option
@click.option(
    "--cache",
    type=options.DIRECTORY_PATH,
    help="The directory of the index.  [default: the user cache directory]",
)
@click.option(
    "--zoom",
    type=click.IntRange(1, 8),
    default=1,
    metavar="N",
    help="Index each image as N × N tiles, for tiny objects.",
)
@click.option(
    "--backbone",
    default="facebook/dinov2-small",
    show_default=True,
    help="A DINOv2 model on the Hugging Face Hub, or in a directory.",
)
@options.jobs_option
@options.device_option
def find(
    collection: tuple[Path, ...],
    positives: list[ImageBox],
    negatives: list[ImageBox],
    positive_hits: list[tuple[Path, list[range]]],
    negative_hits: list[tuple[Path, list[range]]],
    labels: list[str | None],
    hit_label: str | None,
    dataset_path: Path | None,
    classes: str,
    top_k: int,
    min_score: float,
    output_format: str | None,
    output_path: Path | None,
    force: bool,
    with_scores: bool,
    draw_directory: Path | None,
    sheet_path: Path | None,
    with_drafts: bool,
    drafts_format: str | None,
    added_classes: tuple[str, ...],
    **collection_options: Any,
) -> None:
    """Find objects similar to an example in COLLECTION, with no training.

    COLLECTION is directories or images. The first call indexes the images, and later calls index
    only new ones.

    \b
    Examples:
      esslocal find photos/ --like photos/0042.jpg 40,25,310,200 --sheet hits.jpg
      esslocal find photos/ --like-hits hits.jpg 1-4,9 --unlike-hits hits.jpg 5,6 --sheet next.jpg
      esslocal find photos/ --like bee.jpg 12,30,96,88 --name bee --top 100 --drafts
      esslocal find photos/ --like a.jpg 4,9,40,52 --name bee --like b.jpg 7,3,30,28 --name ant
      esslocal find photos/ --examples labelled/ -o boxes.csv
    """
    with_drafts = with_drafts or bool(drafts_format or added_classes)
    if not (positives or positive_hits or dataset_path):
        raise click.UsageError("give an example: --like IMAGE L,T,R,B, or --examples DIRECTORY")
    if classes and not dataset_path:
        raise click.UsageError("--classes chooses among --examples; for --like, use --name")
    if output_path and sheet_path and output_path.resolve() == sheet_path.resolve():
        raise click.UsageError(f"-o and --sheet are both {sheet_path}")
    if with_drafts and (collection[1:] or collection[0].is_file()):
        raise click.UsageError("--drafts needs one directory as COLLECTION")
    from esslocal.retrieval.collection import Collection
    from esslocal.workflows.find import DraftOptions, Query, find_by_example
    from esslocal.workflows.hits import HitReference

    errors = find_by_example(
        collection,
        partial(Collection, **collection_options),
        Query(
            positives,
            labels,
            negatives,
            dataset_path,
            classes.split(","),
            top_k,
            min_score,
            [HitReference(*reference) for reference in positive_hits],
            [HitReference(*reference) for reference in negative_hits],
            hit_label,
        ),
        options.resolve_output(output_format, output_path, force, with_scores),
        draw_directory=draw_directory,
        sheet_path=sheet_path,
        drafting=DraftOptions(drafts_format, added_classes) if with_drafts else None,
    )
    options.report_skipped_files(errors)
