"""Write a dataset of objects pasted on photographs, with model-labelled boxes and no classes.

DINOv2's features separate each photograph's main object from its background.
"""

import csv
from itertools import pairwise, product
from typing import NamedTuple

import cv2
import numpy as np
import torch

from esslocal.backbones import dinov2
from esslocal.backbones.pretrained import PATCH_SIZE, locate_pretrained

PHOTOGRAPH_SIDE = 320
COMPOSITE_SIDE = 448


class Photograph(NamedTuple):
    image: np.ndarray
    mask: np.ndarray
    """1 on the main object, and otherwise 0."""


def find_object_patches(features):
    """Bisect (rows, columns, channel) `features` by a normalized cut, as in TokenCut."""
    tokens = torch.nn.functional.normalize(features.flatten(0, 1) - features.mean((0, 1)), dim=1)
    weights = (tokens @ tokens.T).clamp(min=1e-3)
    scale = weights.sum(1).rsqrt()
    eigenvector = torch.linalg.eigh(scale[:, None] * weights * scale)[1][:, -2] * scale
    mask = (eigenvector > (eigenvector.max() + eigenvector.min()) / 2).view(features.shape[:2])
    mask = mask.numpy().astype(np.uint8)
    return 1 - mask if measure_border_fraction(mask) > 0.5 else mask


def measure_border_fraction(mask):
    return np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]]).mean()


def keep_largest_component(mask):
    _, components, statistics, _ = cv2.connectedComponentsWithStats(mask, connectivity=8)
    areas = np.append(0, statistics[1:, cv2.CC_STAT_AREA])
    return mask * (components == areas.argmax())


def segment_photograph(transformer, path):
    """Return a `Photograph`, or None unless the image has one object, away from its border."""
    image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
    size = np.array(image.shape[1::-1])
    size = PATCH_SIZE * np.rint(size / size.max() * PHOTOGRAPH_SIDE / PATCH_SIZE).astype(int)
    image = cv2.resize(image, size.tolist(), interpolation=cv2.INTER_AREA)
    features = transformer(torch.from_numpy(image)[None])[0, -transformer.config.hidden_size :]
    patches = find_object_patches(features.permute(1, 2, 0))
    largest = keep_largest_component(patches)
    is_single = largest.sum() >= max(0.9 * patches.sum(), 0.05 * patches.size)
    if not is_single or measure_border_fraction(largest) > 0.12:
        return None
    # GrabCut moves the outline from the patch grid to the nearest colour edge.
    coverage = cv2.blur(cv2.resize(largest.astype(np.float32), size.tolist()), (17, 17))
    states = np.array([cv2.GC_BGD, cv2.GC_PR_BGD, cv2.GC_PR_FGD, cv2.GC_FGD], np.uint8)
    trimap = states[np.digitize(coverage, [0.12, 0.55, 0.97])]
    cv2.grabCut(image, trimap, None, None, None, 1, cv2.GC_INIT_WITH_MASK)
    mask = keep_largest_component(cv2.medianBlur(trimap & 1, 5))
    return Photograph(image, mask) if mask.mean() > 0.03 else None


def warp_photograph(photograph, scale, angle, centre, rng):
    """Return the image and the soft mask on a composite's canvas, with the object at `centre`."""
    left, top, width, height = cv2.boundingRect(photograph.mask)
    stretch = np.exp(rng.normal(0, 0.12))
    matrix = cv2.getRotationMatrix2D((0, 0), angle, scale)[:, :2]
    matrix = matrix * [rng.choice([-1, 1]) * stretch, 1 / stretch]
    matrix = np.column_stack([matrix, centre - matrix @ [left + width / 2, top + height / 2]])
    image = cv2.GaussianBlur(photograph.image, (0, 0), max(0.35 / scale, 0.3))
    size = COMPOSITE_SIDE, COMPOSITE_SIDE
    return (
        cv2.warpAffine(image, matrix, size, borderMode=cv2.BORDER_REPLICATE),
        cv2.warpAffine(photograph.mask.astype(np.float32), matrix, size),
    )


def compose_image(photographs, rng):
    """Paste groups of similar objects on a photograph. Returns the image and its objects' boxes."""
    backgrounds = [photographs[index] for index in rng.integers(len(photographs), size=4)]
    if rng.random() < 0.5:  # A photograph's own object has a natural outline and context.
        (image, masks), group_count = join_photographs(backgrounds, rng), rng.integers(2)
    else:
        image, masks, group_count = fill_background(backgrounds[0]), [], rng.integers(2, 5)
    areas = [mask.sum() for mask in masks]
    for _ in range(group_count):
        photograph, side = photographs[rng.integers(len(photographs))], 26 * 7 ** rng.random()
        centre, base_angle = rng.uniform(0, COMPOSITE_SIDE, 2), rng.choice([0, rng.uniform(0, 360)])
        for _ in range(rng.integers(1, 2 + 400 // side)):
            centre = (centre + rng.normal(0, side * rng.choice([0.7, 4]), 2)) % COMPOSITE_SIDE
            scale = 0.8 * side * np.exp(rng.normal(0, 0.2)) / np.sqrt(photograph.mask.sum())
            pixels, alpha = warp_photograph(
                photograph, scale, base_angle + rng.normal(0, 20), centre, rng
            )
            mask = alpha > 0.5
            uncovered = [other & ~mask for other in masks]
            if mask.sum() < 60 or any(
                other.sum() < 0.55 * area for other, area in zip(uncovered, areas, strict=True)
            ):
                continue
            alpha = cv2.GaussianBlur(alpha, (0, 0), rng.uniform(0.4, 1.5))
            alpha *= min(rng.uniform(0.5, 2), 1)
            pixels = cv2.convertScaleAbs(pixels, alpha=rng.uniform(0.7, 1.2))
            image = cv2.blendLinear(pixels, image, alpha, 1 - alpha)
            masks, areas = [*uncovered, mask], [*areas, mask.sum()]
    if rng.random() < 0.2:
        image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None].repeat(3, 2)
    boxes = np.array([cv2.boundingRect(mask.astype(np.uint8)) for mask in masks]).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return image, boxes


def join_photographs(photographs, rng):
    """Resize four photographs into one mosaic. Returns it and the masks of their objects."""
    side = COMPOSITE_SIDE
    x, y = rng.integers(0.38 * side, 0.62 * side, 2).tolist()
    image, masks = np.empty((side, side, 3), np.uint8), np.zeros((4, side, side), bool)
    regions = product(pairwise((0, x, side)), pairwise((0, y, side)))
    for photograph, mask, (columns, rows) in zip(photographs, masks, regions, strict=True):
        region, size = (slice(*rows), slice(*columns)), np.diff([columns, rows]).ravel().tolist()
        image[region] = cv2.resize(photograph.image, size, interpolation=cv2.INTER_AREA)
        mask[region] = cv2.resize(photograph.mask, size)
    return image, list(masks)


def fill_background(photograph):
    """Fill a canvas with reflections of the widest margin beside the photograph's object."""
    left, top, width, height = cv2.boundingRect(photograph.mask)
    image = photograph.image
    margins = image[:top], image[top + height :], image[:, :left], image[:, left + width :]
    margin = max(margins, key=lambda margin: min(margin.shape[:2]))
    if min(margin.shape[:2]) < 8:
        margin = image[:8]
    margin = cv2.resize(margin, None, fx=1.7, fy=1.7)[:COMPOSITE_SIDE, :COMPOSITE_SIDE]
    rows, columns = (COMPOSITE_SIDE - side for side in margin.shape[:2])
    return cv2.copyMakeBorder(margin, 0, rows, 0, columns, cv2.BORDER_REFLECT)


def write_composites(photograph_paths, output_directory, count):
    """Write `count` images to the new `output_directory`, and then their boxes as a CSV file."""
    transformer = dinov2.load_pretrained(locate_pretrained("facebook/dinov2-small")).eval()
    with torch.inference_mode():
        segmented = [segment_photograph(transformer, path) for path in photograph_paths]
    photographs, rng = list(filter(None, segmented)), np.random.default_rng(0)
    output_directory.mkdir(parents=True)
    rows = [["filename", "class", "xmin", "ymin", "xmax", "ymax"]]
    for index in range(count):
        image, boxes = compose_image(photographs, rng)
        if len(boxes):
            cv2.imwrite(output_directory / f"{index}.jpg", image[..., ::-1])
            rows += [[f"{index}.jpg", "object", *box] for box in boxes.tolist()]
    with (output_directory / "boxes.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows(rows)
