"""Train on VOC2006 trainval, score on test, and print Tables 2 and 3 beside the published rows."""

import click

from scripts.experiments.voc2006 import Experiments, source_options


@click.command(help=__doc__, params=list(source_options))
@click.option("--config", default="paper")
def main(voc, mirror, config):
    experiments = Experiments.from_source(voc, mirror)
    click.echo(experiments.run_config(config, output_format="text").output)
    experiments.fail_if_skipped()


if __name__ == "__main__":
    main()
