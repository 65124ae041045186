"""Sign checkpoints of morphreg's hash chains, and prove single records against them.

Exit status: 0 if all is valid, 1 if the chain is broken, 2 if a file, an argument or the
server could not be read, so that nothing was judged.
"""

import argparse
import re
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from .errors import BrokenError, UnreadableError

VALID, BROKEN, UNREADABLE = 0, 1, 2


def _seq(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,17}", text):
        raise argparse.ArgumentTypeError("expected a whole number from 1 up")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="morphreg", description=__doc__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, **files: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for option, meaning in files.items():
            flag = "--" + option.replace("_", "-")
            added.add_argument(flag, metavar="FILE", type=Path, required=True, help=meaning)
        return added

    keygen = command(
        "keygen", "make a private key, and print its public half", key="the file to create"
    )
    keygen.add_argument("name", help="who signs for which database, as in example.com/billing")

    command("public-key", "print the public half of a private key", key="the private key")

    witness = command(
        "witness",
        "check a chain against its last checkpoint, and sign a new one",
        key="the private key",
        checkpoint="the last checkpoint, which the new one replaces",
    )
    witness.add_argument("chain", help="event, memory or a name with a dot")
    witness.add_argument("agent_id", help="the chain's agent; - for a table that is not split")
    witness.add_argument("--thread", metavar="THREAD_ID", help="the chain's thread, if it has one")
    witness.add_argument("--first", action="store_true", help="there is no checkpoint yet")
    witness.add_argument(
        "--new-only", action="store_true", help="do not read older records than the checkpoint's"
    )

    prove = command(
        "prove",
        "write one record with the proof that a checkpoint covers it",
        public_key="the public half of the witness's key",
        checkpoint="a checkpoint, which also names the chain",
    )
    prove.add_argument("seq", type=_seq, help="the record")
    prove.add_argument(
        "--output", metavar="FILE", type=Path, help="a file to create (default: standard output)"
    )

    verify = command(
        "verify",
        "check a proof without a server, and print its record",
        public_key="the public half of the witness's key, got from the witness",
    )
    verify.add_argument("proof", type=Path, help="the file that prove wrote")

    for connecting in (witness, prove):
        connecting.add_argument(
            "--dsn", default="", help="a libpq connection string (default: the PG* variables)"
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    command = arguments.pop("command")
    try:
        from . import commands

        getattr(commands, command.replace("-", "_"))(**arguments)
        return VALID
    except BrokenError as error:
        status, problem = BROKEN, str(error)
    except (UnreadableError, OSError) as error:
        status, problem = UNREADABLE, str(error)
    except ImportError as error:
        status, problem = UNREADABLE, f"a Python package is missing: {error}"
    except Exception:  # noqa: BLE001
        # Python's own status would be 1, which accuses the chain.
        status, problem = UNREADABLE, traceback.format_exc()
    print(f"morphreg {command}: {problem}", file=sys.stderr)
    return status
