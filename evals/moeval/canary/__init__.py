"""A small trained MoE and its two generated tasks, so that the whole gate runs with no download."""

from pathlib import Path

NAME = "canary"
TASKS = ("canary_choice", "canary_math")
CHECKPOINT = Path(__file__).parent / "checkpoint"
REFERENCES = Path(__file__).parent / "references"
