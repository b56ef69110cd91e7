"""The `mixlab` command, which `python -m mixlab` runs too."""

import gc


def main() -> None:
    gc.disable()  # The collector's passes over new modules take a fifth of the time to import them.
    from mixlab.cli.main import main as run_command

    gc.freeze()
    gc.enable()
    try:
        run_command()
    finally:
        gc.freeze()  # Otherwise Python spends a third of a second collecting as it exits.


if __name__ == "__main__":  # The server's worker processes import this file too.
    main()
