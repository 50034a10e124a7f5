"""Selects the splits, images and classes that a run trains on and scores."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from esslocal.boxes import Annotation
from esslocal.datasets.class_coverage import ignore_draft_classes, require_complete_classes
from esslocal.datasets.dataset import Dataset
from esslocal.datasets.diagnostics import (
    describe_implausibilities,
    list_scoring_warnings,
    list_warnings,
)
from esslocal.datasets.file_usage import FileUsage, compute_file_usage
from esslocal.datasets.folds import assign_folds
from esslocal.datasets.holdout import ImageGroups, assign_units
from esslocal.datasets.plausibility import require_plausible_boxes
from esslocal.formats.annotations.class_names import (
    casefold_label,
    choose_classes,
    get_canonical_labels,
)
from esslocal.formats.annotations.image_matching import Entry
from esslocal.utils.errors import InputError, format_count

_DUPLICATE_REASON = "as duplicates of training images (not scored)"
_NO_BOXES_REASON = "with image-level labels but no boxes"


@dataclass(frozen=True)
class Selection:
    """A run's data. Annotations are sorted by id."""

    dataset: Dataset
    train_split: str
    test_split: str | None
    train_images: list[Annotation]
    test_images: list[Annotation]
    """The images to run inference on: the test split's labelled images, or all if it has none."""
    scored_images: list[Annotation]
    """The labelled test images, except duplicates of training images."""
    classes: list[str]
    """The classes to train."""
    scored_classes: list[str]
    """`classes` and, unless the user named the classes, all others in the scored images."""
    rare_classes: list[str]
    """The classes with too few examples to train."""
    groups: ImageGroups
    """The duplicates and the video clips among the labelled images of both splits."""
    fold_by_image: dict[str, int] = field(default_factory=dict)
    """Under cross-validation, each training image's fold. Both splits are then the same."""

    @property
    def has_test_boxes(self) -> bool:
        """Whether the scored images have box annotations, rather than image-level labels."""
        return has_box_annotations(self.scored_images)

    def get_group_keys(self) -> list[str]:
        """Return a key for each training image, shared by duplicates and by a clip's frames."""
        return [*assign_units([image.id for image in self.train_images], self.groups).values()]

    def list_image_paths(self) -> dict[str, list[str]]:
        """Return the paths of the `train` and `test` images in use, relative to the dataset."""
        images_by_role = {
            "train": self.train_images,
            "test": self.scored_images or self.test_images,
        }
        return {
            role: [self.dataset.get_relative_path(image.image) for image in images if image.image]
            for role, images in images_by_role.items()
        }

    def compute_file_usage(self) -> FileUsage:
        """Classify every image and label file of the dataset as used or excluded."""
        train = self.dataset.split_index.get_members(self.train_split)
        test = self.dataset.split_index.get_members(self.test_split) if self.test_split else {}
        test_ids = {image.id for image in self.scored_images or self.test_images}
        used = [train[image.id] for image in self.train_images]
        # An unlabelled test split uses its images, but not their drafts.
        used += [test[id]._replace(file=None) if test[id].draft else test[id] for id in test_ids]
        reasons = {
            test[image.id]: _get_unscored_reason(image, self.scored_images)
            for image in self.test_images
            if image.id not in test_ids
        }
        return compute_file_usage(self.dataset, used, reasons)

    def list_warnings(self) -> list[str]:
        """Return the warnings about excluded files and classes, ambiguities and video clips."""
        images = self.train_images + self.scored_images
        warnings = list_warnings(self.dataset, images, self.compute_file_usage())
        warnings += describe_implausibilities(self.dataset, images, self.groups)
        return [*warnings, *self._describe_clips(), *self._describe_classes()]

    def _describe_clips(self) -> Iterator[str]:
        clips = self.groups["clips"]
        if self.test_split not in self.dataset.split_index.holdout_names:
            training_ids = {image.id for image in self.train_images}
            if shared := [clip for clip in clips if len({id in training_ids for id in clip}) > 1]:
                yield (
                    f"frames of {format_count(len(shared), 'video clip')} are in both "
                    f"{self.train_split} and {self.test_split}, such as {shared[0][0]} to "
                    f"{shared[0][-1]}, so AP is higher than on new video; keep each in one split"
                )
        elif clips:
            frame_count = sum(map(len, clips))
            yield (
                "video frames are held out in whole clips or contiguous runs: "
                f"{format_count(len(clips), 'clip')} with {format_count(frame_count, 'frame')}, "
                f"such as {clips[0][0]} to {clips[0][-1]}"
            )

    def _describe_classes(self) -> Iterator[str]:
        if self.rare_classes:
            yield f"excluded, with too few examples: {', '.join(self.rare_classes)}"
        if untrained := [name for name in self.scored_classes if name not in self.classes]:
            yield f"not trained, so their test objects count as missed: {', '.join(untrained)}"


def select_data(
    dataset: Dataset,
    train: str | None = None,
    test: str | None = None,
    classes: Sequence[str] | None = None,
    min_examples: int = 1,
    drafts: bool = False,
    complete_classes: str = "",
    fold_count: int | None = None,
) -> Selection:
    """Select a run's splits, images and classes.

    Unless `dataset.uses_boxes`, the training images have image-level labels and no boxes.

    Parameters
    ----------
    train, test
        The splits that the user named, if any. A `test` of "none" trains on everything.
    classes
        The classes that the user named, if any.
    min_examples
        The minimum number of training objects for a class to be trained.
    drafts
        Whether to train on unedited drafts too. They are never used as ground truth for scoring.
    complete_classes
        The setting `data.complete_classes`.
    fold_count
        The number of folds in which to cross-validate on `train`. `test` is then ignored.
    """
    if fold_count:
        train, test = train or dataset.split_index.choose_fold_split(), "none"
    train, test = dataset.choose_splits(train, test)
    training, labelled = _read_training(dataset, train, drafts), dataset.read(test) if test else []
    require_plausible_boxes(dataset, labelled)
    testing = labelled or (dataset.list_unlabelled(test) if test else [])
    train_classes, rare_classes = choose_classes(training, classes, min_examples)

    get_members = dataset.split_index.get_members
    members = get_members(train) | (get_members(test) if test else {})
    training_members = {image.id: members[image.id] for image in training}
    scored, groups = _select_test_images(dataset, training_members, test, labelled)
    # A generated split scatters a batch of new images over training and test.
    images = training + labelled if test in dataset.split_index.holdout_names else training
    units = assign_units([image.id for image in images], groups)
    if dataset.uses_boxes:
        require_complete_classes(
            dataset.source, images, members, units, train_classes, complete_classes, drafts
        )
    fold_by_image = {}
    if fold_count:
        fold_by_image = assign_folds(training, units, fold_count)
        test, testing = train, [image for image in dataset.read(train) if image.id in units]
        require_plausible_boxes(dataset, testing)
        scored = ignore_draft_classes(_select_box_annotated(testing), members)

    gt_labels = (label for image in scored for label in _list_scored_labels(image))
    name_by_key = {} if classes else get_canonical_labels(gt_labels)
    name_by_key |= {casefold_label(label): label for label in train_classes}
    scored_classes = [name_by_key[key] for key in sorted(name_by_key)]
    return Selection(
        dataset,
        train,
        test,
        training,
        testing,
        scored,
        train_classes,
        scored_classes,
        rare_classes,
        groups,
        fold_by_image,
    )


def has_box_annotations(images: Sequence[Annotation]) -> bool:
    """Return whether any of `images` is annotated with boxes, even with none."""
    return any(image.image_labels is None for image in images)


def _list_scored_labels(image: Annotation) -> tuple[str, ...]:
    return image.image_labels or image.select(~image.difficult).labels


def _read_training(dataset: Dataset, split: str, drafts: bool) -> list[Annotation]:
    if not dataset.uses_boxes:
        return dataset.read_image_labels(split, drafts)
    if not dataset.has_boxes(split):
        raise InputError(
            f"{dataset.root}: split {split} has image-level labels but no boxes, and this config "
            "trains on boxes; pass --config weak, or label boxes"
        )
    images = _select_box_annotated(dataset.read(split, drafts))
    require_plausible_boxes(dataset, images)
    return images


def _select_box_annotated(images: list[Annotation]) -> list[Annotation]:
    """Return the images whose boxes are known, or all `images` if none has a box annotation.

    An image whose image-level labels name no class is known to have no boxes.
    """
    if not has_box_annotations(images):
        return images
    return [
        image if image.image_labels is None else replace(image, image_labels=None)
        for image in images
        if not (image.image_labels or image.difficult_image_labels)
    ]


def _get_unscored_reason(image: Annotation, scored: Sequence[Annotation]) -> str:
    has_only_labels = image.image_labels or image.difficult_image_labels
    return (
        _NO_BOXES_REASON
        if has_only_labels and has_box_annotations(scored[:1])
        else _DUPLICATE_REASON
    )


def select_scored(dataset: Dataset, split: str) -> tuple[list[Annotation], list[str]]:
    """Return the images of `split` that a run would score, and the warnings about them.

    The training split is the one that `--test-split SPLIT` alone selects, if there is one.
    """
    if not (labelled := dataset.read(split)):
        return [], []
    require_plausible_boxes(dataset, labelled)
    training: dict[str, Entry] = {}
    with suppress(InputError):  # No other split is disjoint from this one.
        members = dataset.split_index.get_members(dataset.choose_splits(None, split)[0])
        training = {id: entry for id, entry in members.items() if entry.labelled}
    scored, groups = _select_test_images(dataset, training, split, labelled)
    members, scored_ids = dataset.split_index.get_members(split), {image.id for image in scored}
    reasons = {
        members[image.id]: _get_unscored_reason(image, scored)
        for image in labelled
        if image.id not in scored_ids
    }
    warnings = list_scoring_warnings(dataset, split, scored, reasons)
    return scored, [*warnings, *describe_implausibilities(dataset, scored, groups)]


def _select_test_images(
    dataset: Dataset, training: dict[str, Entry], test_split: str | None, labelled: list[Annotation]
) -> tuple[list[Annotation], ImageGroups]:
    """Return the `labelled` test images that duplicate no `training` image, and the groups."""
    members = dataset.split_index.get_members(test_split) if test_split else {}
    testing = {image.id: members[image.id] for image in labelled if training}
    groups = dataset.group_images(training | testing)
    duplicates = groups["duplicates"]
    training_ids = {duplicates[id]: id for id in training if id in duplicates}
    scored = [image for image in labelled if duplicates.get(image.id) not in training_ids]
    if labelled and not scored:
        raise InputError(
            f"{dataset.root}: every image of {test_split} is a duplicate of a training image "
            f"(such as {labelled[0].id} of {training_ids[duplicates[labelled[0].id]]}), so the "
            f"metrics would be invalid; put other images in {test_split} or, to train without "
            "scoring, pass --test-split none"
        )
    return ignore_draft_classes(_select_box_annotated(scored), members), groups
