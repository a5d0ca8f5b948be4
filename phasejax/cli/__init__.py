"""The `phasejax` command. A subcommand is a module with a `Command`, and imports JAX only to run."""

import importlib
import os
import sys
from collections.abc import Sequence

import tyro

from phasejax.core import checks

COMMANDS = {
    "compare": "share one policy across phases, or specialise?",
    "reproduce": "run a table or a figure of the paper",
    "certify": "bound the probability of ever reaching an unsafe state",
    "shield": "train in a game with and without shields, and test the risk limit",
    "shift": "did the environment really move, or is that noise?",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status. Bad input gives a message and status 2."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print("usage: phasejax COMMAND [--help] ...\n\nReinforcement learning in a world that changes.\n")
        print("\n".join(f"  {command:<11}{summary}" for command, summary in COMMANDS.items()))
        return 0
    try:
        module = importlib.import_module(f"{__name__}.{checks.choice('command', name, COMMANDS)}")
        config = (tyro.conf.FlagCreatePairsOff,)
        status = tyro.cli(module.Command, prog=f"phasejax {name}", args=arguments, config=config).run()
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would flush into the same pipe at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"phasejax: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
