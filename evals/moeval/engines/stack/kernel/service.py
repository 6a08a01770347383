"""All that `moeval kernel` does with torch. It runs in the kernel's process."""

from pathlib import Path

from moeval.engines.stack.kernel import saved, timing
from moeval.engines.stack.kernel.bench import Bench
from moeval.engines.stack.kernel.target import find_target
from moeval.formats.kernel import Call, Target, Timing
from moeval.formats.symptom import Trial


class Service:
    find_target = staticmethod(find_target)
    outline = staticmethod(saved.outline)

    def load(self, target: Target) -> None:
        self.target, self.bench = target, Bench(target.kernel, target.device)

    def run(self, call: Call) -> Trial:
        return self.bench.run(call)

    def replay(self, path: Path) -> Trial:
        return self.bench.replay(path)

    def time(self, call: Call) -> tuple[Timing, str]:
        return timing.time_call(self.bench, call, self.target.capturable)
