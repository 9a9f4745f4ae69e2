"""The `ringfuse` command."""

import signal
import sys

from ringfuse import _native


def main() -> int:
    # Python's handler only sets a flag for the interpreter, which does not run during the command.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command([sys.executable, sys.argv[0]], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
