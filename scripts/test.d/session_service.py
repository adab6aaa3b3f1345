"""Runs replicas of the session_service example (the one argument) on one Redis, and restarts them all."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

PATIENCE_SECONDS = 300
CHAT = secrets.token_hex(8)
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def start(stack: ExitStack, argv: list[str], **variables: str) -> "subprocess.Popen[str]":
    process = stack.enter_context(
        subprocess.Popen(argv, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
    )
    stack.callback(process.kill)
    return process


def start_redis(stack: ExitStack, socket: Path) -> "subprocess.Popen[str]":
    socket.unlink(missing_ok=True)
    redis = start(stack, ["redis-server", "--port", "0", "--save", "", "--unixsocket", str(socket)])
    deadline = time.monotonic() + PATIENCE_SECONDS
    while subprocess.run(
        ["redis-cli", "-s", str(socket), "ping"], capture_output=True, check=False
    ).returncode:
        assert time.monotonic() < deadline, "Redis did not start"
        time.sleep(0.05)
    return redis


class Replica:
    def __init__(self, stack: ExitStack, socket: Path) -> None:
        self.process = start(stack, [sys.argv[1]], REDIS_URL=f"redis+unix://{socket}")
        assert self.process.stdout is not None
        self.url, self.token = (word.split("=", 1)[1] for word in self.process.stdout.readline().split())

    def request(self, method: str, body: str = "") -> bytes:
        headers = {"Authorization": f"Bearer {self.token}"}
        request = urllib.request.Request(f"{self.url}/chats/{CHAT}", body.encode(), headers, method=method)
        with OPENER.open(request, timeout=PATIENCE_SECONDS) as response:
            return bytes(response.read())

    def turn(self, script: str) -> tuple[str, str]:
        """The sandbox that ran the script, and its output."""
        reply = json.loads(self.request("POST", script))
        assert reply["ended"] == "exited with 0" and not reply["files_lost"], reply
        return reply["sandbox"], reply["stdout"]


def main() -> None:
    with ExitStack() as stack:
        socket = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "redis.sock"
        redis = start_redis(stack, socket)
        replicas = [Replica(stack, socket), Replica(stack, socket)]
        with ThreadPoolExecutor(100) as tasks:
            turns = list(tasks.map(lambda task: replicas[task % 2].turn("echo >>turns"), range(100)))
        (sandbox,) = {sandbox for sandbox, _ in turns}

        for process in (redis, *(replica.process for replica in replicas)):
            process.kill()
            process.wait()
        start_redis(stack, socket)
        restarted = Replica(stack, socket)
        assert restarted.turn("wc -l <turns") == (sandbox, "100\n")
        restarted.request("DELETE")
        assert restarted.turn("ls")[1] == ""
        restarted.request("DELETE")


main()
