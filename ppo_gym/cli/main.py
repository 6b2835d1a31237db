"""Picks the command, and turns bad input into one message and an exit code."""

import signal
import sys
import warnings
from collections.abc import Callable
from functools import partial

from ppo_gym.cli import commands, stages, train
from ppo_gym.distributed.cores import share_busy_cores
from ppo_gym.distributed.launch import check_single_process, has_other_hosts, leave_hung_threads
from ppo_gym.errors import InputError, RankError, brief, in_users_code, show_warnings_plainly
from ppo_gym.escapes import for_terminal
from ppo_gym.secrets import hidden_in_errors, redacted
from ppo_gym.version import __version__

_STAGES = ("sft", "reward-model", "dpo")
_TRAINING = ("train", "resume", *_STAGES)
_COMMANDS: dict[str, Callable[[list[str]], None]] = {
    "train": train.run,
    "resume": commands.resume,
    "eval": commands.evaluate,
    "chat": commands.chat,
    "export": commands.export,
    "compare": commands.compare,
    **{stage: partial(stages.run, stage=stage) for stage in _STAGES},
}
_HELP = """\
usage: ppo-gym COMMAND [flags]

One PPO for classic control and language models.

  train ENV_ID             train on a Gymnasium env: CartPole-v1, ppo_gym/Sentiment-v0, ...
  resume RUN_DIR           continue a run, or extend it
  eval RUN_DIR             play held-out episodes with a trained agent, or with any model
  chat RUN_DIR_OR_MODEL    talk to a language model
  export RUN_DIR OUT       write a transformers folder, or a control policy as .onnx or .pt2
  compare RUN_DIR...       set runs side by side, grouped over seeds

The stages before PPO, each with --model M --data FILE --out DIR:

  sft                      fine-tune on demonstrations
  reward-model             learn a reward from pairs of a chosen and a rejected reply
  dpo                      learn a policy straight from such pairs

ppo-gym COMMAND --help lists a command's flags, and ppo-gym --version gives the version."""


def main(argv: list[str] | None = None) -> None:
    if (
        argv is None
        and sys.argv[1:2]
        and sys.argv[1] in _TRAINING
        and not {"-h", "--help"} & {*sys.argv}
    ):
        share_busy_cores()
    try:
        _run(*(sys.argv[1:] if argv is None else argv) or ["--help"])
    except SystemExit as ending:
        if argv is None:  # the process is ours
            leave_hung_threads(ending.code if isinstance(ending.code, int) else 1)
        raise
    if argv is None:
        leave_hung_threads(0)


def _run(command: str, *args: str) -> None:
    if command in ("-h", "--help", "--version"):
        print(f"ppo-gym {__version__}" if command == "--version" else _HELP)
        return
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)  # save, as on Ctrl-C
    try:
        if command not in _COMMANDS:
            raise InputError(f'There is no command "{command}". Use {", ".join(_COMMANDS)}.')
        if command not in _TRAINING:
            check_single_process(f"ppo-gym {command}")
        redacted(args)  # so that no message shows the secrets in them
        with warnings.catch_warnings(), hidden_in_errors():
            show_warnings_plainly()
            _COMMANDS[command](list(args))
    except InputError as error:
        _exit(f"error: {error}", error, 2)
    except RankError as error:
        _exit(f"error: {error}", error, 1)
    except (ConnectionError, EOFError) as error:
        if any(isinstance(cause, KeyboardInterrupt) for cause in _chain(error)):
            _exit("interrupted.", error, 130)  # the signal reached async envs' workers too
        if isinstance(error, BrokenPipeError) and not _notes(error):
            sys.exit(1)  # as in `ppo-gym train --help | head`
        _exit(f"error: a connection, as to an env's process, broke ({brief(error)}).", error, 1)
    except OSError as error:
        _exit(f"error: {in_users_code(error) or error}.", error, 1)
    except MemoryError as error:
        _exit("error: out of memory. Lower --num-envs, or use less data.", error, 1)
    except KeyboardInterrupt as error:
        _exit("interrupted.", error, 130)
    except Exception as error:
        if place := in_users_code(error):
            _exit(f"error: {place}. Fix it.", error, 1)
        raise
    finally:
        signal.signal(signal.SIGTERM, on_terminate)


def _exit(message: str, error: BaseException, code: int) -> None:
    print(for_terminal(" ".join(["ppo-gym:", message, *_notes(error)])), file=sys.stderr)
    if has_other_hosts() and not isinstance(error, KeyboardInterrupt):
        from ppo_gym.distributed import ranks  # which imports torch

        ranks.join_to_leave()
    sys.exit(code)


def _notes(error: BaseException) -> list[str]:
    """How to go on. Closing the envs may have raised another error on top of the one that says."""
    return [note for cause in _chain(error) for note in getattr(cause, "__notes__", ())]


def _chain(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_chain(error.__context__)]
