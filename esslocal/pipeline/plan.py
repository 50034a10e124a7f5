"""The plan of a run: its data, its settings, and the inputs of each stage."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from esslocal.boxes import Annotation
from esslocal.datasets.dataset import open_dataset
from esslocal.datasets.discovery import is_existing_dataset
from esslocal.datasets.selection import select_data
from esslocal.detectors.registry import find_family
from esslocal.formats.annotations.class_names import clip_annotation
from esslocal.formats.annotations.image_matching import AmbiguousLabelsError
from esslocal.images.decoding import fit_decoding
from esslocal.images.value_range import Decoding
from esslocal.pipeline import image_metadata
from esslocal.pipeline.split_results import select_split_results
from esslocal.pipeline.stage_inputs import collect_stage_inputs
from esslocal.pipeline.workdir import WorkDir, lock_work_directory
from esslocal.samples import Sample
from esslocal.settings import Config, EmptyImages, Table
from esslocal.utils.errors import InputError


@contextmanager
def open_plan(
    path: Path, overrides: Sequence[str] = (), config: str | None = None, **options: Any
) -> Iterator[Plan]:
    """Lock the work directory at `path`, update its saved options, and yield its plan.

    `config` and `overrides` are as for `WorkDir.resolve_config`, and `options` are the arguments of
    `WorkDir.update_options`. If the block fails, the previous options may be restored; see
    `WorkDir.restore_on_error`.
    """
    if not options.get("dataset"):
        WorkDir(path).require_run()
    with lock_work_directory(path) as work, work.restore_on_error():
        work.update_options(**options)
        yield Plan(work, work.resolve_config(config, overrides))


def load_saved_plan(path: Path, test_split: str | None = None) -> Plan:
    """Return the plan that the work directory at `path` has saved, for reading without a lock.

    `test_split` selects another split whose results it has kept.
    """
    work = WorkDir(path)
    work.require_run()
    record = work.state.stages.get("localize")
    if not (record and record.inputs["the test split"] == test_split):
        work.update_options(test_split=test_split)
    return Plan(work, work.resolve_config(None, ()))


class Plan:
    """A work directory's run with a resolved config. Image files are opened lazily."""

    def __init__(self, work: WorkDir, config: Config) -> None:
        self.work, self.config, self.family = work, config, find_family(config.family)
        # Passes over all the images are slow, so runs that share a cache share their results.
        self._metadata_directory = Path(work.state.options.cache or work.path)
        dataset_path, data = work.state.options.dataset, config.data
        if work.exists and not is_existing_dataset(Path(dataset_path)):
            raise InputError(
                f"{dataset_path}: the dataset no longer exists; run `esslocal extract DATASET "
                f"--work {work.path}` with its new path, which reuses every current stage"
            )
        try:
            self._select_data(data.empty_images, data.complete_classes)
        except AmbiguousLabelsError:
            # Earlier releases accepted such labels. Their model stays usable while it is current.
            if (record := work.state.stages.get("train")) is None:
                raise
            self._select_data(
                "background" if data.empty_images == "auto" else data.empty_images, "*"
            )
            if record.find_changes(self.get_stage_inputs("train")):
                raise
        select_split_results(work, self.selection.test_split)
        self.family.check(config, len(self.selection.classes))

    def _select_data(self, empty_images: EmptyImages, complete_classes: str) -> None:
        options, data = self.work.state.options, self.config.data
        cache_path = self._metadata_directory / ".esslocal.copies"
        self.dataset = open_dataset(
            Path(options.dataset), data.exif, cache_path, empty_images, self.family.uses_boxes
        )
        requested = options.train_split, options.test_split, options.classes
        self.selection = select_data(
            self.dataset,
            *requested,
            data.min_examples,
            data.drafts,
            complete_classes,
            options.fold_count,
        )
        self.category_ids = self.dataset.get_category_ids(self.selection.train_split)

    @cached_property
    def decoding(self) -> Decoding:
        """The pixel decoding parameters, estimated from the training images."""
        paths = [annotation.image for annotation in self.selection.train_images if annotation.image]
        return fit_decoding(paths, self.config.data.exif)

    @cached_property
    def train_samples(self) -> list[Sample]:
        """The readable training images, with their ground truth."""
        return self.build_train_samples(self.selection.classes)

    def build_train_samples(self, classes: list[str], test_fold: int | None = None) -> list[Sample]:
        """Return the readable training images outside the fold `test_fold`, with `classes`."""
        selection, group_ids = self.selection, dict[str, int]()
        return [
            sample.with_annotation(annotation, classes, group_ids.setdefault(group, len(group_ids)))
            for annotation, group, sample in zip(
                selection.train_images,
                selection.get_group_keys(),
                self._samples_or_errors,
                strict=False,
            )
            if isinstance(sample, Sample)
            and selection.fold_by_image.get(sample.id, -1) != test_fold
        ]

    @cached_property
    def test_samples(self) -> list[Sample]:
        """The readable test images, without their ground truth."""
        samples = self._samples_or_errors[len(self.selection.train_images) :]
        return [sample for sample in samples if isinstance(sample, Sample)]

    def get_read_errors(self) -> list[str]:
        """Return an error message for each unreadable image."""
        return [
            *dict.fromkeys(error for error in self._samples_or_errors if isinstance(error, str))
        ]

    def iter_warnings(self) -> Iterator[str]:
        """Yield warnings about data that is excluded or inconsistent."""
        yield from self.selection.list_warnings()
        resized_ids = []
        pairs = zip(self._annotations, self._samples_or_errors, strict=True)
        for index, (annotation, sample) in enumerate(pairs):
            if isinstance(sample, str):
                continue
            if annotation.size not in (None, sample.size):
                resized_ids.append(annotation.id)
            if index < len(self.selection.train_images):
                clipped = clip_annotation(annotation, sample.size)
                if len(clipped.boxes) < len(annotation.boxes):
                    yield f"excluded a box of {annotation.id}, which has no area inside the image"
        if resized_ids:
            yield (
                "the annotated size differs from the image's size, so the boxes may be misplaced: "
                f"{len(resized_ids)} images, such as {resized_ids[0]}; `esslocal check` lists them"
            )

    def get_stage_inputs(self, stage: str) -> Table:
        """Return the settings and data fingerprints that the output of `stage` depends on.

        The keys are the names under which a change is reported.
        """
        fingerprints = self._data_fingerprints | self.work.state.get_initialization_inputs()
        return collect_stage_inputs(stage, self.config, fingerprints)

    def get_report_inputs(self) -> Table:
        """Return all that the HTML report depends on: the results and their ground truth."""
        fingerprint = _compute_fingerprint(_list_ground_truth(self.selection.scored_images))
        return self.get_stage_inputs("localize") | {"the test annotations": fingerprint}

    @cached_property
    def _data_fingerprints(self) -> Table:
        train, test = self.selection.train_images, self.selection.test_images
        ground_truth, test_ids = _list_ground_truth(train), [annotation.id for annotation in test]
        fingerprints: Table = {
            "the training images": _compute_fingerprint(self._list_image_keys(train)),
            "the training annotations": _compute_fingerprint(ground_truth, self.category_ids),
            "the classes": self.selection.classes,
            "the test images": _compute_fingerprint(test_ids, self._list_image_keys(test)),
            "the test split": self.selection.test_split,
        }
        if fold_by_image := self.selection.fold_by_image:
            fingerprints["the test folds"] = _compute_fingerprint(fold_by_image)
        return fingerprints

    def _list_image_keys(self, annotations: Sequence[Annotation]) -> list[object]:
        """Return each image's digest and annotated size, which determines its orientation."""
        return [
            (annotation.image and self._digests.get(annotation.image), annotation.size)
            for annotation in annotations
        ]

    @property
    def _annotations(self) -> list[Annotation]:
        return self.selection.train_images + self.selection.test_images

    @cached_property
    def _digests(self) -> dict[Path, str]:
        paths = [annotation.image for annotation in self._annotations if annotation.image]
        return image_metadata.compute_digests(paths, self._metadata_directory)

    @cached_property
    def _samples_or_errors(self) -> list[Sample | str]:
        return image_metadata.load_samples(
            self._annotations, self._digests, self.decoding, self._metadata_directory
        )


def _list_ground_truth(annotations: Sequence[Annotation]) -> list[object]:
    """Return each image's labels, boxes and difficult flags, or its image-level labels, as JSON."""
    return [
        (annotation.labels, annotation.boxes.tolist(), annotation.difficult.tolist())
        if annotation.image_labels is None
        else (annotation.image_labels, annotation.difficult_image_labels)
        for annotation in annotations
    ]


def _compute_fingerprint(*values: object) -> str:
    """Hash `values`. Work directories store the result, so the formula is part of their format."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]
