"""The entry point of the `esslocal` script and of `python -m esslocal`."""

import sys


def main() -> None:
    """Run the command line. Ctrl-C during its imports has the same result as during a command."""
    try:
        from esslocal.utils.process import ensure_interrupts

        with ensure_interrupts():
            from esslocal import cli

        cli.main(prog_name="esslocal")
    except KeyboardInterrupt:
        sys.exit("\nAborted!")


if __name__ == "__main__":
    main()
