"""Two small trained MoEs and their generated tasks, so that the whole gate runs with no download."""

from pathlib import Path

from moeval.canary import chat

NAME = "canary"
TASKS = ("canary_choice", "canary_math")
CHECKPOINT = Path(__file__).parent / "checkpoint"
REFERENCES = Path(__file__).parent / "references"

CHECKPOINTS = {NAME: CHECKPOINT, chat.NAME: chat.CHECKPOINT}
DEFAULT_TASKS: dict[str, tuple[str, ...]] = {NAME: TASKS, chat.NAME: chat.TASKS}
