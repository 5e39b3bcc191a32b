"""Where the command starts. It imports next to nothing until it can answer Ctrl-C."""

import signal
import sys

from fedley.core.errors import INTERRUPTED, INTERRUPTED_STATUS


def main() -> None:
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    # A job in the background starts with Ctrl-C ignored, and stays so.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    try:
        from fedley import cli

        cli.main()
    except (KeyboardInterrupt, Exception):
        # A library that is interrupted as it loads may raise an error of its own instead, such as ImportError.
        if not interrupted:
            raise
        print(INTERRUPTED, file=sys.stderr)
        sys.exit(INTERRUPTED_STATUS)


if __name__ == "__main__":
    main()
