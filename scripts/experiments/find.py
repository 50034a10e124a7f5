"""The tables of docs/find.md: how often `find` is right from one example, and how fast it is."""

import random
from itertools import islice
from pathlib import Path

import click
import numpy as np

import esslocal
from esslocal.box_ops import box_iou
from esslocal.datasets.dataset import open_dataset
from esslocal.formats.annotations.class_names import clip_annotation
from esslocal.images.decoding import read_image_size
from esslocal.retrieval.contrast_search import find_boxes_above
from esslocal.retrieval.query import run_query
from esslocal.retrieval.ranking import Hit
from esslocal.utils.process import limit_threads
from esslocal.utils.text_tables import render_table
from scripts.bench.timing import format_milliseconds, time_call
from scripts.runs import VOC2006_CLASSES

TOP_K = 20
QUERIES_PER_CLASS = 5
DIRECTORY_TYPE = click.Path(path_type=Path, exists=True)


def sample_examples(annotations, label):
    """Sample one object that is not difficult from each of a few random images."""
    rng, choices = random.Random(label), []
    for annotation in (candidate for candidate in annotations if label in candidate.labels):
        annotation = clip_annotation(
            annotation.select(~annotation.difficult), read_image_size(annotation.image)
        )
        if boxes := [
            box
            for box, box_label in zip(annotation.boxes, annotation.labels, strict=True)
            if box_label == label
        ]:
            choices.append((annotation.image, rng.choice(boxes), label))
    return rng.sample(choices, min(QUERIES_PER_CLASS, len(choices)))


def count_true_positives(detections, ground_truth, min_iou):
    """Count the objects that a detection of their class matches with an IoU of `min_iou`."""
    matched = set()
    for label, _, box, image in detections:
        gt_boxes = ground_truth[image].boxes[
            [name == label for name in ground_truth[image].labels] or slice(0)
        ]
        if (ious := box_iou(np.array([box]), gt_boxes)[0]).max(initial=0) >= min_iou:
            matched.add((image, ious.argmax()))
    return len(matched)


def search_exhaustively(maps, sizes_for, count, max_per_image):
    """Return the top `count` hits by searching every map independently."""
    hits = [
        Hit(score, image, tuple(np.divide(box, sizes_for(scores.shape).cells)))
        for image, scores in enumerate(maps)
        for score, box in islice(
            find_boxes_above(scores, sizes_for(scores.shape), 1e-6), max_per_image
        )
    ]
    return sorted(hits, key=lambda hit: -hit.score)[:count]


def search_one_box_per_image(maps, sizes_for, count, max_per_image):
    """Search every image for one box, which is a lower bound on the exhaustive cost."""
    return search_exhaustively(maps, sizes_for, count, 1)


def measure_precision(data, split, classes, cache, jobs):
    """Return the collection, its queries, and their precisions at an IoU of 0.5 and of 0.1."""
    dataset = open_dataset(data)
    training, ground_truth = (
        dataset.read("train"),
        {str(item.image): item for item in dataset.read(split)},
    )
    collection = esslocal.Collection(ground_truth, cache, jobs=jobs)
    labels = [label for annotation in ground_truth.values() for label in annotation.labels]
    queries, precisions = [], []
    for label in classes or sorted(item for item in set(labels) if labels.count(item) >= TOP_K):
        class_queries = [
            collection.build_queries([item])[0] for item in sample_examples(training, label)
        ]
        results = [
            run_query(item, collection.index, collection.background, TOP_K)
            for item in class_queries
        ]
        counts = [
            [count_true_positives(item, ground_truth, min_iou) for min_iou in (0.5, 0.1)]
            for item in results
        ]
        click.echo(f"{data.name} {label}: {[item for item, _ in counts]} of {TOP_K}", err=True)
        queries += class_queries
        precisions += [np.divide(item, TOP_K) for item in counts]
    return collection, queries, precisions


def print_query_times(collection, queries):
    """Print the CPU time from example features to refined boxes. The tenfold index has repeats."""
    index, background, rows = collection.index, collection.background, []
    tenfold = index._replace(samples=index.samples * 10, stored=index.stored * 10)
    with limit_threads(1):
        for name, images, *search in (
            ("Best first", index),
            ("Every image, for one box each", index, search_one_box_per_image),
            ("Best first", tenfold),
        ):
            times = [
                time_call(run_query, query, images, background, TOP_K, *search)[0]
                for query in queries
            ]
            statistics = map(format_milliseconds, (np.mean(times), np.median(times), max(times)))
            rows.append([name, f"{len(images.stored):,}", *statistics])
        click.echo(
            render_table(["Search", "Images", "Mean, ms", "Median", "Slowest"], rows, "markdown")
        )
        best_first_seconds, detections = time_call(run_query, queries[0], index, background, TOP_K)
        exhaustive_seconds, expected = time_call(
            run_query, queries[0], index, background, TOP_K, search_exhaustively
        )
    same = "the same" if list(detections) == list(expected) else "OTHER"
    click.echo(
        f"\nThe first query takes {format_milliseconds(best_first_seconds)} ms. Searching every "
        f"image for {TOP_K} boxes takes {format_milliseconds(exhaustive_seconds)} ms, and gives "
        f"{same} boxes.\n"
    )


@click.command(help=__doc__)
@click.option("--voc2007", type=DIRECTORY_TYPE, help="Also the collection that is timed.")
@click.option("--sets", type=DIRECTORY_TYPE, help="A directory of datasets.")
@click.option("--split", default="val", show_default=True, help="The collection in each.")
@click.option("--cache", default="work/find", type=click.Path(path_type=Path), show_default=True)
@click.option("--jobs", type=click.IntRange(min=1), help="Cores for indexing.  [default: all]")
@click.option("--accuracy-only", is_flag=True, help="Skip the table of query times.")
def main(voc2007, sets, split, cache, jobs, accuracy_only):
    fields, rows = sorted(item for item in sets.iterdir() if item.is_dir()) if sets else [], []
    for data in [voc2007] * bool(voc2007) + fields:
        classes = VOC2006_CLASSES.split(",") if data == voc2007 else None
        collection, queries, precisions = measure_precision(data, split, classes, cache, jobs)
        sizes = [
            sum(item.nbytes for item in load_arrays().values())
            for load_arrays in collection.index.stored
        ]
        rows.append([data.name, len(queries), *np.mean(precisions, 0).tolist(), max(sizes) // 1000])
        if data == voc2007 and not accuracy_only:
            print_query_times(collection, queries[::QUERIES_PER_CLASS])
    header = ["Set", "Queries", "Right at 0.5", "At 0.1", "KB an image, at most"]
    click.echo(render_table(header, rows, "markdown"))


if __name__ == "__main__":
    main()
