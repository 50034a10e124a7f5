"""The results of several test splits in one work directory.

The record `localize` is that of the current test split. The record of an earlier one is kept as
`localize SPLIT`, with its files, for as long as the model and its settings stay the same.
"""

from esslocal.formats.results.voc import get_classification_file_name
from esslocal.pipeline.workdir import (
    FOLDS_DIRECTORY,
    PICTURES_DIRECTORY,
    RESULTS_DIRECTORY,
    WorkDir,
)
from esslocal.settings import Table

_RECORD_PREFIX = "localize "


def select_split_results(work: WorkDir, split: str | None) -> None:
    """Make the kept record of `split` the current one, if there is one. Nothing is written."""
    stages = work.state.stages
    previous_split = stages["localize"].inputs["the test split"] if "localize" in stages else None
    if previous_split == split:
        return
    if previous_split:
        stages[_RECORD_PREFIX + previous_split] = stages["localize"]
    if record := stages.pop(f"{_RECORD_PREFIX}{split}", None):
        stages["localize"] = record


def delete_stale_results(work: WorkDir, inputs: Table) -> None:
    """Delete all results but those of other splits that agree with the stage's `inputs`."""
    stages, kept_names = work.state.stages, set[str]()
    for key in [key for key in stages if key.startswith(_RECORD_PREFIX)]:
        if all(name.startswith("the test ") for name in stages[key].find_changes(inputs)):
            file_name = get_classification_file_name(key.removeprefix(_RECORD_PREFIX), "")
            prefix = f"{RESULTS_DIRECTORY}/{file_name.removesuffix('.txt')}"
            kept_names.update(name for name in work.state.owned_files if name.startswith(prefix))
            kept_names.update(stages[key].files)
        else:
            del stages[key]
    for directory in (RESULTS_DIRECTORY, FOLDS_DIRECTORY, PICTURES_DIRECTORY):
        work.delete_outputs(f"{directory}/", kept_names)
