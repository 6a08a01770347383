"""Times `moeval report` on 500 cases by 90 nights.

    python benchmarks/report_at_scale.py RESULTS

RESULTS is the folder of any real night. Its records, taken in turn, fill the 45,000 places.
"""

import datetime
import itertools
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from moeval.formats.session import Manifest, Record
from moeval.store.results import PytestRun, require_nights

CASES, NIGHTS, SHARDS = 500, 90, 4


def write_nights(folder: Path, samples: list[Record]) -> None:
    cases = [f"test_scale.py::TestModel{index // 50}::test_{index // 10}[case{index}]" for index in range(CASES)]
    for day, shard in itertools.product(range(NIGHTS), range(SHARDS)):
        own = [
            samples[(index + day) % len(samples)].model_copy(update={"id": case})
            for index, case in enumerate(cases)
            if index % SHARDS == shard
        ]
        manifest = Manifest(
            night=f"night{day}",
            started=datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC) + datetime.timedelta(days=day),
            commit=f"{day:012x}",
            shard=(shard + 1, SHARDS),
            cases=[record.id for record in own],
            elsewhere=[case for index, case in enumerate(cases) if index % SHARDS != shard],
            summaries={record.id: record.summary() for record in own},
        )
        session = PytestRun(folder / manifest.night / str(shard), manifest)
        session.save()
        (session.folder / "cases").mkdir()
        for index, record in enumerate(own):  # not PytestRun.store, which waits for the disk each time
            (session.folder / "cases" / f"{index}.json").write_text(record.model_dump_json())


def main(results: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_nights(Path(scratch), require_nights(results)[-1].records())
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "moeval", "report", scratch], check=True, stdout=subprocess.DEVNULL)
        seconds, usage = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
        page = (Path(scratch) / "report.html").stat().st_size
    print(
        f"{CASES} cases by {NIGHTS} nights: {seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU), "
        f"{usage.ru_maxrss / 1024:.0f} MB at the peak, a page of {page / 2**20:.1f} MB"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
