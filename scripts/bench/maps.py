"""Real inputs for the search: the test images and weights of `paper` runs."""

import functools
import itertools
import math

from esslocal import config, load_model
from esslocal.detectors.classical import box_prior, codebooks
from esslocal.detectors.classical.encoded_samples import subsample_examples
from esslocal.detectors.classical.search_grid import SearchGrid
from esslocal.detectors.classical.words import context, structured
from esslocal.pipeline.cache import Cache
from esslocal.pipeline.plan import load_saved_plan
from esslocal.pipeline.run import PipelineRun
from esslocal.pipeline.workers import Workers
from esslocal.search import Sum, maximise


class SilentJournal:
    say = save = restore = staticmethod(lambda *_: None)


def sample_real_cases(runs, count):
    """Return `count` pairs of words and weights, alternating among the `RealMaps` in `runs`."""
    cases_by_run = [
        [
            (words, run.get_weights(label))
            for words, label in run.load_words(math.ceil(count / len(runs)))
        ]
        for run in runs
    ]
    return list(itertools.chain(*zip(*cases_by_run, strict=False)))[:count]


class RealMaps:
    def __init__(self, work):
        self.work = work
        self.plan, self.model = load_saved_plan(work), load_model(work / "model.npz")

    def load_words(self, count):
        """Return the words of the last `count` test images, each with a class index in rotation."""
        config, parameters = self.model.config, self.model.detector.parameters
        features = [
            codebooks.encode_sample(item, config, parameters)
            for item in self.plan.test_samples[-count:]
        ]
        classes = len(self.model.classes)
        return [
            (SearchGrid.from_image_size(item.size).locate_words(item), i % classes)
            for i, item in enumerate(features)
        ]

    def get_weights(self, label):
        return self.model.detector.parameters[f"class-{label}"]["cells"]

    @functools.cached_property
    def examples(self):
        plan, cache = self.plan, Cache(self.plan.work.cache, Workers())
        run = PipelineRun(plan.config, self.model.classes, plan.train_samples, [], cache)
        return codebooks.fit_codebooks_and_encode(plan.train_samples, plan.config, run)[1]

    def fit_structured_weights(self, label, *overrides):
        """Fit weights and a prior by a short structured training on the same words."""
        short_schedule = "structured.passes=4", "structured.beta=fixed", "localizer.max_images=200"
        plain = "levels=1", "power=0", "thinning=0", "prior=false", "sides=0"
        settings = config.load_config(
            "talk", [*short_schedule, *(f"structured.{setting}" for setting in plain), *overrides]
        )
        examples = subsample_examples(self.examples, label, settings)
        global_contexts = (
            []
            if settings.structured.beta == "absent"
            else [context.fit_global_context(examples, examples, 0)]
        )
        weights = structured.fit_localizer(
            examples, label, settings, global_contexts, SilentJournal
        )

        def compute_best_score(features):
            return maximise(
                Sum(
                    SearchGrid.from_image_size(features.size)
                    .locate_words(features)
                    .weighted(weights["cells"][0])
                )
            ).score

        return weights | {"prior": box_prior.fit_prior(examples, label, 0.05, compute_best_score)}
