"""Measures this library and its peers in turns: `compare.py CONTENDER IMAGE RESULTS.json`.

Each contender is a process of its own that times its own calls. In every round, each makes a sandbox,
takes each step in turn with the others, and tears the sandbox down.
"""

import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

ROUNDS = 5
# Each step runs at most this often in a round, and for about this long.
STEPS = {"create": 1, "warm": 200, "shell": 100, "file": 100, "bulk": 1, "teardown": 1}
SECONDS_A_STEP = 4.0
OURS = "sandbox-runner"

Results = dict[str, dict[str, dict[str, float | None]]]


class Contender:
    def __init__(self, argv: list[str]) -> None:
        self.process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.samples: dict[str, list[float]] = defaultdict(list)
        self.memory: float | None = None

    def ask(self, step: str, count: int) -> list[float]:
        assert self.process.stdin and self.process.stdout
        print(step, count, file=self.process.stdin, flush=True)
        return [float(seconds) for seconds in json.loads(self.process.stdout.readline())]

    def take(self, step: str, most: int) -> None:
        if step == "bulk" and self.memory is None:
            self.memory = self.peak_memory()
        if most > 1:
            # The first run opens a session or warms a cache, and the second says how many fit the time.
            most = max(3, min(most, int(SECONDS_A_STEP / self.ask(step, 2)[1])))
        self.samples[step] += self.ask(step, most)

    def peak_memory(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def summary(self) -> dict[str, float | None]:
        def median(step: str) -> float | None:
            return statistics.median(self.samples[step]) * 1000 if self.samples[step] else None

        # A program that is started for each command has no caller of its own to measure.
        is_library = bool(self.samples["teardown"])
        return {
            "Create to first result, ms": median("create"),
            "Warm command, median, ms": median("warm"),
            "Warm command, 99th percentile, ms": statistics.quantiles(
                self.samples["warm"], n=100, method="inclusive"
            )[98]
            * 1000,
            "Shell command, ms": median("shell"),
            "1 KiB file round trip, ms": median("file"),
            "50 MB of output, ms": median("bulk"),
            "Teardown, ms": median("teardown"),
            "Caller's memory, MiB": self.memory if is_library else None,
            "Caller's memory with 50 MB held, MiB": self.peak_memory() if is_library else None,
        }


def measure(commands: dict[str, list[str]]) -> dict[str, dict[str, float | None]]:
    contenders = {name: Contender(argv) for name, argv in commands.items()}
    try:
        for number in range(ROUNDS):
            order = list(contenders.values())
            order = order[number % len(order) :] + order[: number % len(order)]
            for step, most in STEPS.items():
                for contender in order:
                    # The one before may have left the daemon or the kernel with work to finish.
                    time.sleep(0.3)
                    contender.take(step, most)
        return {name: contender.summary() for name, contender in contenders.items()}
    finally:
        for contender in contenders.values():
            contender.process.communicate()


def figure(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def print_table(place: str, columns: dict[str, dict[str, float | None]]) -> None:
    print(f"\n| {place} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for row in columns[OURS]:
        values = [column[row] for column in columns.values()]
        best = min(value for value in values if value is not None)
        cells = (f"**{figure(value)}**" if value == best else figure(value) for value in values)
        print(f"| {row} | {' | '.join(cells)} |")


def main() -> None:
    ours, image, output = sys.argv[1:]
    peer = [sys.executable, str(Path(__file__).with_name("contender.py"))]
    on_docker = {name: [*peer, name, image] for name in ["SWE-ReX", "llm-sandbox", "docker-py", "docker run"]}
    on_host = {name: [*peer, name] for name in ["bare bubblewrap", "Codex"]}
    results: Results = {
        "Docker": measure({OURS: [ours, "docker", image], **on_docker}),
        "Host": measure({OURS: [ours, "host"], **on_host}),
    }
    Path(output).write_text(json.dumps({"format": 1, "results": results}, indent=1) + "\n")
    for place, columns in results.items():
        print_table(place, columns)


if __name__ == "__main__":
    main()
