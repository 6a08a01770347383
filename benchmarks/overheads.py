"""What moeval costs outside the model. Run it from the repository's root, with MMLU in MOEVAL_DATA."""

import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median

REPEATS = 5


def command_seconds(*words: str, folder: str = ".") -> float:
    def once() -> float:
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", *words], cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - started

    return median(once() for _ in range(REPEATS))


def prepare_mmlu(samples: int) -> str:
    from moeval import MMLU
    from moeval.engines.checkpoint import Checkpoint, Model
    from moeval.gate.case import data_from_environment
    from moeval.tasks.loaded import LoadedTask
    from true_shapes import GRANITE

    def peak_megabytes() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    tokenizer = Checkpoint(Model(name=GRANITE)).tokenizer
    before, started = peak_megabytes(), time.perf_counter()
    task = LoadedTask(MMLU(), data_from_environment(), tokenizer)
    questions = list(task.questions(task.subset(samples)))
    return f"{len(questions):,} MMLU items: {time.perf_counter() - started:.1f} s, {peak_megabytes() - before:.0f} MB"


def main() -> None:
    print(f"moeval --help: {command_seconds('moeval', '--help'):.2f} s")
    print(f"collecting tests/accuracy: {command_seconds('pytest', '--collect-only', 'tests/accuracy'):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        with_plugin = command_seconds("pytest", "--markers", folder=folder)
        without = command_seconds("pytest", "--markers", "-p", "no:moeval", folder=folder)
    print(f"starting pytest elsewhere: {with_plugin:.2f} s, and {without:.2f} s without the plugin")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for line in pool.map(prepare_mmlu, (1400, 4096, 14042)):
            print(line)


if __name__ == "__main__":
    main()
