"""The second bundled model: a Qwen3-MoE that chats, ends its turns, and retrieves from 4,096 tokens."""

from pathlib import Path

NAME = "canary-chat"
TASKS = ("canary_lookup",)
CHECKPOINT = Path(__file__).parent / "checkpoint"
