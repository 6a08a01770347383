"""A small trained MoE and its two generated tasks, so that the whole gate runs with no download."""

from pathlib import Path

NAME = "canary"
CHECKPOINT = Path(__file__).parent / "checkpoint"
