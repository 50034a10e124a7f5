"""The `Run` through which a detector family uses the cache and the workers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version

from esslocal.detectors.interface import WarmStart
from esslocal.detectors.registry import find_family
from esslocal.model import Model
from esslocal.pipeline.cache import Cache, FitFunction, PerImageFunction
from esslocal.pipeline.initial_model import InitialModelFile
from esslocal.pipeline.lineage import Lineage, build_lineage
from esslocal.pipeline.shards import compute_key
from esslocal.pipeline.stage_inputs import normalize_cache_key
from esslocal.samples import Sample, Stored
from esslocal.settings import Config, Table
from esslocal.utils.errors import InputError
from esslocal.utils.progress import show_progress

_RECORDED_PACKAGES = "esslocal", "numpy", "numba", "scikit-learn", "pillow"
"""The packages whose versions a model file records."""


class PipelineRun:
    """The implementation of `interface.Run`, which documents the attributes and methods."""

    def __init__(
        self,
        config: Config,
        classes: list[str],
        train_samples: Sequence[Sample],
        test_samples: Sequence[Sample],
        cache: Cache,
    ) -> None:
        self.config, self.family, self.cache = config, find_family(config.family), cache
        self.classes, self.train_samples, self.testing = classes, train_samples, test_samples
        self.seed, self.device = config.seed, cache.workers.device
        self.jobs = cache.workers.core_count
        images_and_boxes = [
            (
                sample.digest,
                sample.size,
                sample.decoding,
                sample.duplicate_group_id,
                sample.ignored.tolist(),
                sample.boxes.tolist(),
            )
            for sample in train_samples
        ]
        labels = [(sample.labels.tolist(), sample.difficult.tolist()) for sample in train_samples]
        if not self.family.uses_boxes:
            labels = [
                (sample.image_labels.tolist(), sample.difficult_image_labels.tolist())
                for sample in train_samples
            ]
        self.training = compute_key(images_and_boxes, labels, classes, config.seed)

    def per_image(
        self,
        title: str,
        samples: Sequence[Sample],
        make: PerImageFunction,
        key: object,
        threaded: bool = False,
    ) -> list[Stored]:
        versioned_key = self.family.version, normalize_cache_key(key)
        return self.cache.load_or_compute_per_image(title, samples, make, versioned_key, threaded)

    def fit(self, title: str, make: FitFunction, key: object) -> Stored:
        return self.cache.load_or_fit(title, {title: make}, self._get_fit_key(key), True)[0]

    def fit_each(self, title: str, makes: Mapping[str, FitFunction], key: object) -> list[Stored]:
        return self.cache.load_or_fit(title, makes, self._get_fit_key(key))

    def progress[Item](
        self, title: str, items: Iterable[Item], total: int | None = None
    ) -> Iterator[Item]:
        return show_progress(title, items, total)

    def _get_fit_key(self, key: object) -> object:
        return self.family.version, self.training, normalize_cache_key(key)

    def validate_classes(self) -> None:
        """Raise an `InputError` for a class that has no usable training box or positive image.

        A box is unusable if it is difficult, in an unreadable image, or outside its image.
        """
        uses_boxes = self.family.uses_boxes
        present_indices = {
            index
            for sample in self.train_samples
            for index in (
                sample.labels[~sample.difficult] if uses_boxes else sample.image_labels
            ).tolist()
        }
        for index, name in enumerate(self.classes):
            if index not in present_indices:
                kind = "box" if uses_boxes else "image"
                raise InputError(f"class {name!r} has no usable {kind}; exclude it with --classes")

    def train_model(self, metadata: Table, initial: InitialModelFile | None = None) -> Model:
        """Train a model whose `about` has `metadata`, the data's fingerprint and the versions.

        It starts from the weights of `initial`, if given.
        """
        samples = self.train_samples
        if self.family.supports_warm_start:
            lineage = build_lineage(samples, self.classes, initial.lineage if initial else None)
        else:
            lineage = Lineage(dict.fromkeys(sample.digest for sample in samples), {})
        if initial:
            is_seen = initial.lineage.find_seen(samples, samples)
            warm_start = WarmStart(initial.model.detector, initial.digest, is_seen)
            detector = self.family.fine_tune(samples, self.config, self, warm_start)
            metadata = metadata | {"initial_model": initial.digest}
        else:
            detector = self.family.fit(samples, self.config, self)
        data_summary = {"data": self.training, "images": len(self.train_samples)}
        versions = {name: version(name) for name in _RECORDED_PACKAGES}
        about = data_summary | metadata | {"versions": versions}
        return Model(detector, samples[0].decoding, about, lineage.to_bytes())
