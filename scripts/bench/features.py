"""SURF and word assignment beside their peers."""

import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.cluster import KMeans

from esslocal.features import colour, kmeans, surf
from esslocal.images.decoding import read_image
from scripts.bench.timing import (
    COMPARISON_HEADER,
    format_comparison,
    measure_min_times,
    print_table,
    time_call,
)


def time_opencv_surf(python, greys, repeats):
    """Return the seconds and keypoint counts of `opencv_surf.py` under another Python."""
    with tempfile.TemporaryDirectory() as directory:
        np.savez(archive := Path(directory, "greys.npz"), *greys)
        command = [python, Path(__file__).with_name("opencv_surf.py"), archive, str(repeats)]
        return json.loads(subprocess.check_output(command))


def measure_features(options):
    if not options.voc:
        return print_table(
            "Features",
            COMPARISON_HEADER,
            [format_comparison("SURF and words", "VOC2007", None, None)],
        )
    paths = sorted(options.voc.glob("JPEGImages/*.jpg"))[-options.count // 3 :]
    greys = [colour.normalize_to_grey(read_image(path)[0]) for path in paths]
    first, _ = time_call(surf.detect_and_describe, greys[0])
    our_seconds, results = measure_min_times(surf.detect_and_describe, greys)
    descriptors = [rows for *_, rows in results]
    peer = time_opencv_surf(options.surf_python, greys, 3) if options.surf_python else {}
    agreement = f"{sum(map(len, descriptors)):,} keypoints to its {sum(peer.get('counts', [])):,}"
    rows = [
        format_comparison(
            "SURF", f"OpenCV {peer.get('version', '')}", peer.get("seconds"), our_seconds, agreement
        )
    ]
    note = f"{len(greys)} images. SURF's first call, left out, took {first:.1f} s."
    return print_table(
        "Features",
        COMPARISON_HEADER,
        [
            *rows,
            *_measure_word_assignment(
                [image_descriptors for image_descriptors in descriptors if len(image_descriptors)]
            ),
        ],
        note,
    )


def _measure_word_assignment(descriptors):
    pool = np.concatenate(descriptors)
    centres = kmeans.fit_kmeans(pool, 3000, np.random.default_rng(0), iterations=2)
    peer = KMeans(len(centres), init=centres, n_init=1, max_iter=1).fit(centres)
    assign = partial(kmeans.assign_words, centres=peer.cluster_centers_)

    work, (our_seconds, _) = (
        f"Assignment to {len(centres):,} words",
        measure_min_times(assign, descriptors),
    )
    agreement = f"{(assign(pool) != peer.predict(pool)).sum()} of {len(pool):,} words differ"
    yield format_comparison(
        work,
        "KMeans.predict",
        measure_min_times(peer.predict, descriptors)[0],
        our_seconds,
        agreement,
    )
