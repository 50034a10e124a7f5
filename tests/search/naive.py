"""Naive reference implementations. Add a quality function to `CASES` to have it tested."""

import itertools
import math

import numba
import numpy as np

from esslocal import search
from esslocal.box_ops import box_iou

VOCABULARY_SIZE = 5
JIT_ENABLED = not numba.config.DISABLE_JIT


def get_trials(count):
    """Return the range of `count` random trials, or of far fewer with the JIT disabled."""
    return range(count if JIT_ENABLED else 2 + count // 40)


class Scene:
    """A small random canvas with visual words, from which the cases draw their data."""

    def __init__(self, seed, max_points=14):
        self.rng = rng = np.random.default_rng(seed)
        self.size = self.width, self.height = rng.integers(1, 8, 2).tolist()
        point_count = rng.integers(0, max_points)
        self.x, self.y = (
            rng.integers(0, self.width, point_count),
            rng.integers(0, self.height, point_count),
        )
        self.word_ids = rng.integers(0, VOCABULARY_SIZE, point_count)
        self.words = search.Words(self.x, self.y, self.word_ids, self.size)
        self.centre_y, self.centre_x = np.mgrid[: self.height, : self.width] + 0.5

    def make_map(self, masked=True):
        scores = self.rng.normal(self.rng.normal(0, 0.4), 1, (self.height, self.width))
        if self.rng.random() < 0.3:
            scores = scores.round()
        if masked and scores.size > 3 and self.rng.random() < 0.3:
            scores.flat[self.rng.integers(scores.size)] = self.rng.choice([-np.inf, -1e30])
        return scores

    def to_relative_coordinates(self, box):
        left, top, right, bottom = box
        return (self.centre_x - left) / (right - left), (self.centre_y - top) / (bottom - top)

    def make_box_mask(self, box, theta=0.0):
        u, v = self.to_relative_coordinates(box)
        return (-theta <= u) & (u < 1 + theta) & (-theta <= v) & (v < 1 + theta)

    def find_points(self, box):
        return np.flatnonzero(self.make_box_mask(box)[self.y, self.x])

    def make_boxes(self, count):
        top_left = self.rng.random((count, 2)) * self.size
        return np.hstack([top_left.round(), top_left.round() + self.rng.integers(1, 5, (count, 2))])


def make_sum_case(scene):
    scores = scene.make_map()
    return search.Sum(scores), lambda box, _: scores[scene.make_box_mask(box)].sum()


def make_points_case(scene):
    weights = scene.rng.normal(size=VOCABULARY_SIZE)
    quality = search.Sum(scene.words.weighted(weights))
    return quality, lambda box, _: weights[scene.word_ids[scene.find_points(box)]].sum()


def make_likelihood_case(scene):
    probabilities = scene.rng.random((scene.height, scene.width))

    def score_box(box, _):
        inside = probabilities[scene.make_box_mask(box)]
        return math.log(np.prod(inside / 0.3) / np.prod((1 - inside) / 0.7))

    return search.Likelihood(probabilities, 0.3), score_box


def make_pyramid_case(scene):
    weights = scene.rng.random(scene.rng.integers(1, 4))
    cells = [(n, *cell) for n in range(1, len(weights) + 1) for cell in np.ndindex(n, n)]
    maps = [scene.make_map(masked=index == 1) for index in range(len(cells))]

    def score_box(box, _):
        u, v = scene.to_relative_coordinates(box)
        return sum(
            weights[n - 1] * scores[((u * n + 1e-9) // 1 == j) & ((v * n + 1e-9) // 1 == i)].sum()
            for (n, i, j), scores in zip(cells, maps, strict=True)
        )

    return search.Pyramid(maps, weights), score_box


def make_ring_case(scene):
    scores, theta = scene.make_map(masked=False), scene.rng.choice([0.5, 2**-0.5, 1.37])
    quality = search.Ring(scores, theta)

    def score_box(box, _):
        return scores[scene.make_box_mask(box, theta) & ~scene.make_box_mask(box)].sum()

    return quality, score_box


def make_mask_case(scene):
    scores, cells = scene.make_map(), scene.rng.random((3, 4)) < 0.6
    cells[1, 1] = True

    def score_box(box, _):
        inside, (u, v) = scene.make_box_mask(box), scene.to_relative_coordinates(box)
        rows, columns = (v[inside] * 3 + 1e-9).astype(int), (u[inside] * 4 + 1e-9).astype(int)
        return scores[inside][cells[rows, columns]].sum()

    return search.Mask(scores, cells), score_box


def make_density_case(scene):
    scores, power = scene.make_map(), scene.rng.choice([0.5, 1])
    quality = search.Density(scores, power)
    return (
        quality,
        lambda box, _: (
            scores[scene.make_box_mask(box)].sum() / scene.make_box_mask(box).sum() ** power
        ),
    )


def make_prior_case(scene):
    min_size, max_size = scene.rng.integers(1, 3, 2), scene.rng.integers(2, 8, 2)
    normals = {name: tuple(scene.rng.uniform(0.5, 4, 2)) for name in ("aspect", "area", "x", "y")}

    def score_box(box, _):
        left, top, right, bottom = box
        width, height = sides = right - left, bottom - top
        if (sides < min_size).any() or (sides > max_size).any():
            return -math.inf
        (aspect, s1), (area, s2), (x, s3), (y, s4) = normals.values()
        logs = math.log(width / height / aspect) / s1, math.log(width * height / area) / s2
        shifts = ((left + right) / 2 - x) / s3, ((top + bottom) / 2 - y) / s4
        return -0.7 * np.square(logs + shifts).sum() / 2

    return search.Prior(
        **normals, weight=0.7, min_size=tuple(min_size), max_size=tuple(max_size)
    ), score_box


def make_loss_case(scene):
    gt_boxes = scene.make_boxes(scene.rng.integers(0, 3))
    quality = search.OverlapLoss(gt_boxes, 2)
    return quality, lambda box, _: 2 - 2 * box_iou(np.array([box]), gt_boxes).max(initial=0)


def make_apart_case(scene):
    reference_boxes = scene.make_boxes(2)
    quality = search.Apart(reference_boxes, 0.25)
    return (
        quality,
        lambda box, _: -math.inf if box_iou(np.array([box]), reference_boxes).max() >= 0.25 else 0,
    )


def bind_histogram_case(kernel):
    def make_case(scene):
        references = scene.rng.integers(0, 3, (3, VOCABULARY_SIZE))
        coefficients = scene.rng.normal(size=3)
        normalized = references / np.maximum(references.sum(1, keepdims=True), 1)

        def score_box(box, _):
            counts = np.bincount(scene.word_ids[scene.find_points(box)], minlength=VOCABULARY_SIZE)
            histogram = counts / max(counts.sum(), 1)
            chi2 = ((histogram - normalized) ** 2 / np.maximum(histogram + normalized, 1e-300)).sum(
                1
            )
            values = {
                "intersection": np.minimum(histogram, normalized).sum(1),
                "chi2": -chi2,
                "exp-chi2": np.exp(-chi2 / 0.6),
            }
            return values[kernel] @ coefficients

        return search.Histogram(scene.words, references, kernel, coefficients, 0.6), score_box

    return make_case


def make_binary_case(scene):
    weights = scene.rng.normal(size=VOCABULARY_SIZE)
    quality = search.BinaryHistogram(scene.words, weights)
    return quality, lambda box, _: weights[np.unique(scene.word_ids[scene.find_points(box)])].sum()


def make_patterns_case(scene):
    rng, patterns = scene.rng, []
    for size in rng.integers(1, 4, 8):
        relations = [search.Relation(0, 1, dx=(0, 3)), search.Relation(size - 1, 0, dy=(-9, 1))]
        graph = relations if size > 1 and rng.random() < 0.5 else ()
        patterns.append(
            search.Pattern(rng.integers(0, VOCABULARY_SIZE, size).tolist(), rng.normal(), graph)
        )

    def is_present(pattern, point_indices):
        candidates = [
            [p for p in point_indices if scene.word_ids[p] == word] for word in pattern.words
        ]
        return any(
            (not pattern.relations or len(set(nodes)) == len(nodes))
            and all(
                dx[0] <= scene.x[nodes[b]] - scene.x[nodes[a]] <= dx[1]
                and dy[0] <= scene.y[nodes[b]] - scene.y[nodes[a]] <= dy[1]
                for a, b, dx, dy in pattern.relations
            )
            for nodes in itertools.product(*candidates)
        )

    def score_box(box, _):
        point_indices = scene.find_points(box)
        return sum(pattern.weight for pattern in patterns if is_present(pattern, point_indices))

    return search.Patterns(scene.words, patterns), score_box


def bind_ellipse_case(shape):
    def make_case(scene):
        scores = scene.make_map()

        def score_box(box, _):
            if shape is search.Circle and box[2] - box[0] != box[3] - box[1]:
                return -math.inf
            u, v = scene.to_relative_coordinates(box)
            return scores[np.hypot(u - 0.5, v - 0.5) <= 0.5].sum()

        return shape(scores), score_box

    return make_case


def make_rotated_case(scene):
    scores = scene.make_map()

    def score_box(box, angle):
        rotation = np.exp(1j * math.radians(angle))
        centre = complex(box[0] + box[2], box[1] + box[3]) / 2
        half = complex(box[2] - box[0], box[3] - box[1]) / 2
        corners = centre + rotation * np.array([half, -half, half.conjugate(), -half.conjugate()])
        border_distances = [
            corners.real,
            corners.imag,
            scene.width - corners.real,
            scene.height - corners.imag,
        ]
        if np.min(border_distances) < -1e-9:
            return -math.inf
        local = (scene.centre_x + 1j * scene.centre_y - centre) / rotation
        inside = (abs(local.real) <= half.real + 1e-9) & (abs(local.imag) <= half.imag + 1e-9)
        return scores[inside].sum()

    return search.Rotated(scores, [0, scene.rng.choice([30, 45, 70])]), score_box


def make_custom_case(scene):
    quality = search.Custom(lambda boxes: -0.3 * boxes.widths()[0])
    return quality, lambda box, _: -0.3 * (box[2] - box[0])


def make_aspect_limits_case(scene):
    low, high = np.sort(scene.rng.choice([0, 1 / 3, 1, 4 / 3, 2], 2)) + np.array([0, 1e-9])

    def score_box(box, _):
        width, height = box[2] - box[0], box[3] - box[1]
        return 0 if low <= width / height <= high and height <= 5 else -math.inf

    return search.Prior(min_aspect=low, max_aspect=high, max_size=(9, 5)), score_box


def scale_case(make_part, factors):
    def make_case(scene):
        (quality, score_part), factor = make_part(scene), scene.rng.choice(factors)

        def score_box(box, angle):
            score = score_part(box, angle)
            return score if score == -math.inf else factor * score

        return factor * quality, score_box

    return make_case


def add_cases(*cases):
    def make_case(scene):
        qualities, references = zip(*(make_part(scene) for make_part in cases), strict=True)
        return sum(qualities[1:], qualities[0]), lambda *arguments: sum(
            reference(*arguments) for reference in references
        )

    return make_case


CASES = {
    "sum": make_sum_case,
    "points": make_points_case,
    "likelihood": make_likelihood_case,
    "pyramid": make_pyramid_case,
    "ring": make_ring_case,
    "mask": make_mask_case,
    "density": make_density_case,
    "intersection": bind_histogram_case("intersection"),
    "chi2": bind_histogram_case("chi2"),
    "exp-chi2": bind_histogram_case("exp-chi2"),
    "binary": make_binary_case,
    "patterns": make_patterns_case,
    "circle": bind_ellipse_case(search.Circle),
    "ellipse": bind_ellipse_case(search.Ellipse),
    "rotated": make_rotated_case,
    "sum+prior": add_cases(make_sum_case, make_prior_case),
    "sum+loss": add_cases(make_sum_case, make_loss_case),
    "sum+apart": add_cases(make_points_case, make_apart_case),
    "sum+custom": add_cases(make_sum_case, make_custom_case),
    "sum+ring+prior": add_cases(make_sum_case, make_ring_case, make_prior_case),
    "pyramid+ring+loss": add_cases(
        make_pyramid_case, make_points_case, make_ring_case, make_loss_case
    ),
    "ellipse+prior": add_cases(bind_ellipse_case(search.Ellipse), make_prior_case),
    "sum+aspect limits": add_cases(make_sum_case, make_aspect_limits_case),
    "scaled sum": scale_case(make_sum_case, [0, 0.3]),
    "scaled ring+scaled prior": add_cases(
        scale_case(make_ring_case, [-2, 0.5]), scale_case(make_prior_case, [0, 3])
    ),
    "patterns+chi2": add_cases(make_patterns_case, bind_histogram_case("chi2")),
}


def all_boxes(width, height, margin=0):
    """Return every box on a canvas that is extended by `margin` pixels on each side."""
    x_ranges = itertools.combinations(range(-margin, width + margin + 1), 2)
    y_ranges = itertools.combinations(range(-margin, height + margin + 1), 2)
    return [(x[0], y[0], x[1], y[1]) for x, y in itertools.product(x_ranges, y_ranges)]


def compute_max_sum(scores):
    """Return the maximum sum of any box by brute force. Masks are clamped to keep precision."""
    integral = np.pad(
        np.where(scores > -1e20, scores, -1e5).astype(np.longdouble).cumsum(0).cumsum(1), (1, 0)
    )
    left, top, right, bottom = np.array(all_boxes(*scores.shape[::-1])).T
    return (
        integral[bottom, right]
        - integral[top, right]
        - integral[bottom, left]
        + integral[top, left]
    ).max()
