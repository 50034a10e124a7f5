"""The commands that inspect runs, models and configs, and `prune`."""

import json
from pathlib import Path

import click

from esslocal.cli import options


@click.command()
@options.make_work_option()
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the images in use.")
def status(work_directory: Path, as_json: bool) -> None:
    """Show which stages are current, and why the others are stale.

    \b
    Example:
      esslocal status --work work/voc
    """
    from esslocal.pipeline.plan import load_saved_plan
    from esslocal.pipeline.stages import get_stale_reasons

    plan = load_saved_plan(work_directory)
    saved, selection, reasons = plan.work.state.options, plan.selection, get_stale_reasons(plan)
    if as_json:
        summary = {
            "dataset": saved.dataset,
            "config": saved.config,
            "overrides": saved.overrides,
            "family": plan.config.family,
            "train_split": selection.train_split,
            "test_split": selection.test_split,
            "folds": saved.fold_count,
            "classes": selection.classes,
            "stages": {
                stage: {"current": not reason, "reason": reason}
                for stage, reason in reasons.items()
            },
        }
        click.echo(json.dumps(summary | selection.list_image_paths(), indent=2))
        return
    test_name = f"{saved.fold_count} folds" if saved.fold_count else selection.test_split or "none"
    rows = {
        "dataset": f"{saved.dataset} ({selection.train_split} -> {test_name})",
        "config": " ".join([saved.config, *saved.overrides]),
        "classes": ", ".join(selection.classes),
    }
    for stage, reason in reasons.items():
        rows[stage] = f"stale: {reason}" if reason else "current"
    click.echo("\n".join(f"{name:9} {text}" for name, text in rows.items()))


@click.command()
@click.argument("model", type=options.FILE_PATH)
def info(model: Path) -> None:
    """Print a model's classes, settings, data fingerprint and versions, as JSON.

    \b
    Example:
      esslocal info work/voc/model.npz
    """
    from esslocal.formats.model_npz import read_archive

    if model.suffix.lower() == ".onnx":
        from esslocal.formats.model_onnx import OnnxSession

        header = OnnxSession(model).header
    else:
        header = read_archive(model)[0]
    click.echo(json.dumps(header, indent=2))


@click.command()
@click.argument("name", required=False)
@click.option("--all", "show_all", is_flag=True, help="Print every setting, including defaults.")
def configs(name: str | None, show_all: bool) -> None:
    """List the built-in configs with their families, or print one.

    A config file that starts with `extends = "NAME"` needs only the settings that it changes.

    \b
    Examples:
      esslocal configs
      esslocal configs paper > mine.toml
    """
    from esslocal.config import list_config_names, load_config, locate_config
    from esslocal.settings import as_table, flatten_table

    if name is None:
        for config_name in list_config_names():
            summary = locate_config(config_name).read_text("utf-8").splitlines()[0].lstrip("# ")
            click.echo(f"{config_name:12} {load_config(config_name).family:7} {summary}")
        return
    config = load_config(name)  # This also validates a file that is printed verbatim.
    if not show_all:
        click.echo(locate_config(name).read_text("utf-8-sig"), nl=False)
        return
    for key, value in flatten_table(as_table(config)).items():
        if value is not None:
            click.echo(f"{key} = {json.dumps(value)}")


@click.command()
@click.argument("directory", type=options.DIRECTORY_PATH)
@click.option("--dry-run", is_flag=True, help="Only report what would be deleted.")
def prune(directory: Path, dry_run: bool) -> None:
    """Delete the cached arrays that no run uses. DIRECTORY is a cache or a work directory.

    \b
    Example:
      esslocal prune work/voc
    """
    from esslocal.pipeline.pruning import prune_cache

    file_count, byte_count = prune_cache(directory, dry_run)
    action = "would delete" if dry_run else "deleted"
    click.echo(f"{action} {file_count} files, {byte_count / 1e6:,.1f} MB")
