"""The `export` command, which writes a model as one ONNX file."""

from pathlib import Path

import click

from esslocal.cli import options


@click.command()
@click.argument("model", type=options.FILE_PATH)
@click.argument("images", type=options.ANY_PATH, nargs=-1)
@click.option(
    "-o",
    "--output",
    "output_path",
    type=options.FILE_PATH,
    help="[default: MODEL with the suffix .onnx]",
)
@click.option("--float32", is_flag=True, help="Do not quantize: the file is larger and slower.")
@click.option("--force", is_flag=True, help="Replace a file that esslocal did not export.")
def export(
    model: Path, images: tuple[Path, ...], output_path: Path | None, float32: bool, force: bool
) -> None:
    """Write a deep or fast model as one ONNX file, which runs without PyTorch.

    The export is first verified against the model on a subset of IMAGES. The default is the images
    of the work directory that contains MODEL, or else synthetic images.

    \b
    Example:
      esslocal export work/photos/model.npz -o photos.onnx
    """
    output_path = output_path or model.with_suffix(".onnx")
    if output_path.suffix.lower() != ".onnx":
        raise click.UsageError(f"-o {output_path} must end in .onnx")
    from esslocal.workflows.export import export_model_file

    export_model_file(model, output_path, images, quantize=not float32, force=force)
    click.echo(output_path)
