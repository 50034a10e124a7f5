"""Random sequences of labelling steps never lose an edit, and never count a draft as a label."""

import copy
import shutil
import tempfile
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from esslocal.boxes import Detections
from esslocal.cli.prelabel import DRAFT_FORMATS
from esslocal.datasets.dataset import open_dataset
from esslocal.inference.drafts import Drafts, write_drafts
from tests.datasets.drafts.label_tool import (
    CLASS_NAMES,
    FILE_PER_IMAGE,
    get_suffix,
    load_files,
    save_file,
)
from tests.formats.samples import IMAGE_SIZE, summarize_annotations, write_file, write_image

HYPOTHESIS_SETTINGS = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=7,
    stateful_step_count=20,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
# Few boxes, so that rounds repeat each other and a deletion can recreate an earlier draft.
DRAFT_BOXES = [(0, 0, 20, 30), (40, 10, 70, 61), (60, 5, 97, 25)]
IMAGE_INDICES = st.integers(0, 11)


@dataclass
class ExpectedImage:
    """What a person has decided about an image, and what the model has drafted."""

    labels: list | None = None
    draft: list = field(default_factory=list)
    draft_classes: frozenset = frozenset()
    reviewed_classes: frozenset = frozenset()


class LabellingLoop(RuleBasedStateMachine):
    def __init__(self, directory, format_name):
        super().__init__()
        self.root, self.format = Path(tempfile.mkdtemp(dir=directory)), format_name
        self.numbers, self.suffix = count(), get_suffix(format_name)
        self.expected = {stem: ExpectedImage() for stem in "abcd"}
        for seed, stem in enumerate(self.expected):
            write_image(self.root / f"{stem}.png", seed)
        if format_name == "yolo":
            write_file(self.root / "classes.txt", "\n".join(CLASS_NAMES))
        self.expected["a"].labels = [("cat", (5, 5, 50, 50))]
        self.save_annotations(
            ("a" if format_name in FILE_PER_IMAGE else "own") + self.suffix, self.get_labels()
        )
        self.draft_classes([0, 1, 3, 6], ["cat", "dog"])

    def get_labels(self):
        images = self.expected.items()
        return {stem: image.labels for stem, image in images if image.labels is not None}

    def save_annotations(self, file, objects_by_stem):
        predicted = objects_by_stem if ".drafts" in file else ()
        save_file(self.root / file, self.format, objects_by_stem, predicted)

    def select_image(self, index):
        """Return a stem, its expected state, and the file in which a person would open it."""
        stem = sorted(self.expected)[index % len(self.expected)]
        file = next(entry.file for entry in self.dataset.source.entries if entry.path_stem == stem)
        return stem, self.expected[stem], file

    def has_ambiguous_duplicate(self, stem):
        """Return whether an identical image has the same boxes, as a label for a draft or back.

        Only modification times distinguish the two under new names, and `cp *` resets those.
        """

        def get_signature(name):
            image = self.expected[name]
            objects = sorted([*(image.labels or ()), *image.draft])
            return (self.root / f"{name}.png").read_bytes(), objects

        return any(
            get_signature(name) == get_signature(stem) and image != self.expected[stem]
            for name, image in self.expected.items()
        )

    def submit_labels(self, stem, file, objects):
        """Save `objects` as a person's labels for an image, which reviews its draft."""
        image = self.expected[stem]
        reviewed = image.reviewed_classes | image.draft_classes
        self.expected[stem] = ExpectedImage(objects, reviewed_classes=reviewed)
        if self.format == "label-studio":
            self.save_annotations("own.json", self.get_labels())
        else:
            self.save_annotations(file, load_files(self.root, self.format)[file] | {stem: objects})

    @rule(
        masks=st.lists(st.integers(0, 7), min_size=4, max_size=4),
        classes=st.sampled_from([["cat", "dog"], ["dog"], ["emu"]]),
    )
    def draft_classes(self, masks, classes):
        """Draft `classes`. `emu` is added to labelled images too."""
        added, results = {"emu"}.intersection(classes), []
        for index, (stem, image) in enumerate(sorted(self.expected.items())):
            boxes = [box for bit, box in enumerate(DRAFT_BOXES) if masks[index % 4] >> bit & 1]
            objects = [(classes[box[1] % len(classes)], box) for box in boxes]
            detections = Detections.of([label for label, _ in objects], [0.5] * len(boxes), boxes)
            results.append((self.root / f"{stem}.png", IMAGE_SIZE, detections))
            drafted = set(classes) if image.labels is None else added - image.reviewed_classes
            image.draft = [item for item in image.draft if item[0] not in drafted]
            image.draft += [item for item in objects if item[0] in drafted]
            image.draft_classes |= drafted
        write_drafts(self.root, results, classes, added_classes=added)

    @rule(index=IMAGE_INDICES)
    def correct_box(self, index):
        """Move the last box, which is a drafted one if there is any, or else draw one."""
        stem, image, file = self.select_image(index)
        objects = [*(image.labels or ()), *image.draft]
        if image.draft or not image.draft_classes:
            label = objects.pop()[0] if objects else "cat"
        else:
            label = max(image.draft_classes)
        number = next(self.numbers)
        self.submit_labels(stem, file, [*objects, (label, (1 + number, 2, 90, 50))])

    @rule(index=IMAGE_INDICES)
    def delete_box(self, index):
        stem, image, file = self.select_image(index)
        is_whole_task = self.format != "label-studio" or image.labels is None
        if is_whole_task and (image.draft or (image.labels and not image.draft_classes)):
            objects = [*(image.labels or ()), *image.draft][:-1]
            # An export that only repeats another file is outdated, unless its other images tell.
            files = load_files(self.root, self.format) if file.startswith("export") else {}
            if not any(
                sorted(objects_by_stem[stem]) == sorted(objects)
                for objects_by_stem in files.values()
                if stem in objects_by_stem
            ):
                self.submit_labels(stem, file, objects)

    @rule(index=IMAGE_INDICES)
    def accept_draft(self, index):
        stem, image, file = self.select_image(index)
        objects = [*(image.labels or ()), *image.draft]
        if self.format == "label-studio" and (image.labels is None or image.draft):
            self.submit_labels(stem, file, objects)
        elif image.draft_classes:
            assert Drafts(self.root).accept([self.root / f"{stem}.png"]) == 1
            reviewed = image.reviewed_classes | image.draft_classes
            self.expected[stem] = ExpectedImage(objects, reviewed_classes=reviewed)

    @rule(index=IMAGE_INDICES)
    def rename_image(self, index):
        stem, new_stem = self.select_image(index)[0], f"renamed{next(self.numbers)}"
        if self.has_ambiguous_duplicate(stem):
            return
        files = load_files(self.root, self.format)
        for path in self.root.glob(f"{stem}.*"):
            path.rename(path.with_stem(new_stem))
        for file, images in files.items() if self.format not in FILE_PER_IMAGE else ():
            if stem in images:
                images[new_stem] = images.pop(stem)
                self.save_annotations(file, images)
        self.expected[new_stem] = self.expected.pop(stem)

    @rule(index=IMAGE_INDICES)
    def copy_draft(self, index):
        """Copy an image together with its untouched draft."""
        (stem, image, file), new_stem = self.select_image(index), f"copy{next(self.numbers)}"
        if image.labels is None and not self.has_ambiguous_duplicate(stem):
            shutil.copy(self.root / f"{stem}.png", self.root / f"{new_stem}.png")
            if self.format in FILE_PER_IMAGE:
                shutil.copy(self.root / file, self.root / f"{new_stem}{self.suffix}")
            else:
                self.save_annotations(
                    file, load_files(self.root, self.format)[file] | {new_stem: image.draft}
                )
            self.expected[new_stem] = copy.deepcopy(image)

    @rule(keeps_original=st.booleans())
    def export_drafts(self, keeps_original):
        """Rename or copy a file that lists many drafts."""
        for path in self.root.glob("*.drafts.*") if self.format != "label-studio" else ():
            has_edits = self.get_labels().keys() & load_files(self.root, self.format)[path.name]
            transfer = shutil.copy if keeps_original and not has_edits else shutil.move
            transfer(path, self.root / f"export{next(self.numbers)}{self.suffix}")

    @rule()
    def copy_directory(self):
        """As `cp *` does, which omits hidden files."""
        target = Path(tempfile.mkdtemp(dir=self.root.parent))
        for path in self.root.glob("[!.]*"):
            shutil.copy(path, target)
        self.root = target

    @rule()
    def save_again(self):
        for file, images in load_files(self.root, self.format).items():
            self.save_annotations(file, images)

    @invariant()
    def check_labels_and_drafts(self):
        self.dataset = open_dataset(self.root, empty_images="background")
        entries = {entry.path_stem: entry for entry in self.dataset.source.entries}
        assert entries.keys() == self.expected.keys()
        for stem, image in self.expected.items():
            entry = entries[stem]
            raw = self.dataset.read_raw_annotation(entry).to_annotation(stem, None, "")
            objects = sorted(summarize_annotations([raw])[stem])
            assert entry.labelled == (image.labels is not None), stem
            if entry.labelled:
                assert entry.draft_classes == image.draft_classes, stem
                labels = [item for item in objects if item[0] not in entry.draft_classes]
                assert labels == sorted(image.labels), stem
            if not (entry.labelled and self.format == "label-studio"):
                assert objects == sorted([*(image.labels or ()), *image.draft]), stem


@pytest.mark.parametrize("format_name", DRAFT_FORMATS)
def test_edits_are_kept_and_drafts_are_never_labels(tmp_path, format_name):
    run_state_machine_as_test(
        lambda: LabellingLoop(tmp_path, format_name), settings=HYPOTHESIS_SETTINGS
    )
