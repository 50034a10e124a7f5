"""Draw the figures of the docs. Those of `docs/search.md` come from running its examples."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Polygon, Rectangle

import esslocal
from esslocal.formats.synthetic import paint
from esslocal.report.overlay import draw_boxes, draw_evidence, save_image
from esslocal.search.core.score_maps import to_dense

DOCS_DIRECTORY = Path("docs")


def iter_search_examples():
    """Run each section's examples, and yield its image name, score map and result outlines."""
    namespace = {}
    for section in (DOCS_DIRECTORY / "search.md").read_text("utf-8").split("\n## "):
        for code in re.findall(r"```python\n(.*?)```", section, re.S):
            exec(code, namespace)
        if image_link := re.search(r"\(images/(search-[\w-]+\.png)\)", section):
            results = namespace.pop("results", None) or [namespace["result"]]
            yield (
                image_link[1],
                to_dense(namespace["scores"]),
                [line for result in results for line in namespace["quality"].get_outlines(result)],
            )


def draw_search_example(name, scores, outlines):
    figure = Figure((3.6, 2.7))
    axes, limit = figure.add_axes((0, 0, 1, 1)), np.abs(scores).max()
    extent = 0, *scores.shape[::-1], 0
    axes.imshow(scores, "RdBu_r", vmin=-limit, vmax=limit, extent=extent, interpolation="nearest")
    if np.count_nonzero(scores) < 20:
        y, x = np.nonzero(scores)
        axes.scatter(x + 0.5, y + 0.5, 80, scores[y, x], cmap="RdBu_r", vmin=-limit, vmax=limit)
    for outline in outlines:
        axes.add_patch(Polygon(outline, fill=False, linewidth=1.5))
    axes.axis("off")
    figure.savefig(DOCS_DIRECTORY / "images" / name, dpi=100)


def draw_bounds():
    """Draw the cells that each bound counts for one set of boxes."""
    rng, figure = np.random.default_rng(3), Figure((9, 2.4), layout="constrained")
    scores = rng.normal(-0.6, 1, (16, 24))
    scores[4:12, 6:18] += 1.2
    y, x = np.indices(scores.shape)
    columns = ((y >= 6) & (y < 10)) | ((y >= 1) & (y < 15) & (scores > 0))
    column_intervals = [(left, right) for left in range(2, 10) for right in range(15, 23)]
    left, right = max(
        column_intervals, key=lambda interval: (scores * columns)[:, slice(*interval)].sum()
    )
    largest, smallest = (
        (y >= 1) & (y < 15) & (x >= 2) & (x < 22),
        (y >= 6) & (y < 10) & (x >= 9) & (x < 15),
    )
    best = max(
        (
            (t, b, *interval)
            for t in range(1, 7)
            for b in range(10, 16)
            for interval in column_intervals
        ),
        key=lambda edges: scores[edges[0] : edges[1], edges[2] : edges[3]].sum(),
    )
    counted_cells = {
        "The report's bound": smallest | (largest & (scores > 0)),
        "The row-interval bound": columns & (left <= x) & (x < right),
        "The best member": (best[0] <= y) & (y < best[1]) & (best[2] <= x) & (x < best[3]),
    }
    for axes, (title, cells) in zip(figure.subplots(1, 3), counted_cells.items(), strict=True):
        axes.imshow(
            scores, "RdBu_r", vmin=-3, vmax=3, extent=(0, 24, 16, 0), alpha=np.where(cells, 1, 0.08)
        )
        for corner, width, height in (((2, 1), 20, 14), ((9, 6), 6, 4)):
            axes.add_patch(Rectangle(corner, width, height, fill=False, linestyle="--"))
        axes.set(title=f"{title}: {scores[cells].sum():.0f}", xticks=[], yticks=[])
    figure.savefig(DOCS_DIRECTORY / "images/bounds.png", dpi=100)


def draw_evidence_example():
    """Draw a `paper` model's boxes and evidence on a synthetic image, for the README."""
    rng, labels = np.random.default_rng(5), ["dice", "target"]
    corners = rng.integers(5, 60, (25, 2, 2)) + np.array([(0, 30), (170, 20)])
    boxes = np.concatenate([corners, corners + rng.integers(90, 125, (25, 2, 2))], axis=2)
    images = [paint((360, 230), labels, image_boxes, rng) for image_boxes in boxes]
    model = esslocal.train(
        images[1:], boxes[1:], [labels] * 24, "paper", {"features.surf.words": 60}
    )
    detections = model.localize(images[0])
    evidence_image = draw_evidence(images[0], *model.evidence(images[0], "dice"))
    pair = (
        draw_boxes(images[0], detections),
        draw_boxes(evidence_image, detections.select(detections.labels == "dice")),
    )
    save_image(DOCS_DIRECTORY / "images/evidence.png", np.hstack(pair))


if __name__ == "__main__":
    (DOCS_DIRECTORY / "images").mkdir(exist_ok=True)
    draw_bounds()
    draw_evidence_example()
    for example in iter_search_examples():
        draw_search_example(*example)
