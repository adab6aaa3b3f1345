"""One peer's side of `scripts/compare`: `contender.py NAME [IMAGE]`.

It reads a step and a count from each line of stdin, and answers with the seconds that each run took.
Each peer is imported only by its own process, so that the process's memory is that peer's.
"""

import asyncio
import io
import json
import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

BULK = 50_000_000
LINE = "x" * 99
CONTENT = "x" * 1024


def mount(folder: str) -> str:
    """Puts a peer's files on the daemon's disk, as ours are, and not on the slower root file system."""
    return f"{folder}:/sandbox"


class Peer:
    """The steps, for a peer that has nothing better for them than a command."""

    def start(self) -> None:
        """Makes the sandbox, where the peer keeps one."""

    def run(self, script: str) -> str | bytes:
        """Runs `sh -c script`, which must succeed, and returns its stdout."""
        raise NotImplementedError

    def create(self) -> None:
        self.start()
        self.warm()

    def warm(self) -> None:
        self.run("true")

    def shell(self) -> None:
        assert len(self.run("echo hello")) == 6

    def file(self) -> None:
        self.run(f"printf {CONTENT} >file")
        assert len(self.run("cat file")) == len(CONTENT)

    def bulk(self) -> None:
        assert len(self.run(f"yes {LINE} | head -c {BULK}")) == BULK

    def teardown(self) -> None:
        raise NotImplementedError


class PerCommand(Peer):
    """A program that makes a sandbox for each command, and so has no teardown of its own."""

    def __init__(self, prefix: Callable[[str], list[str]]) -> None:
        self.folder = tempfile.TemporaryDirectory()
        self.prefix = prefix(self.folder.name)

    def run(self, script: str) -> bytes:
        argv = [*self.prefix, "sh", "-c", script]
        return subprocess.run(
            argv, cwd=self.folder.name, stdin=subprocess.DEVNULL, capture_output=True, check=True
        ).stdout


class DockerPy(Peer):
    def __init__(self, image: str) -> None:
        import docker

        self.client, self.image, self.folder = docker.from_env(), image, tempfile.TemporaryDirectory()

    def start(self) -> None:
        self.container = self.client.containers.run(
            self.image, ["sleep", "3600"], detach=True, network_mode="none", volumes=[mount(self.folder.name)]
        )

    def run(self, script: str) -> bytes:
        code, output = self.container.exec_run(["sh", "-c", script])
        assert code == 0
        return bytes(output)

    def file(self) -> None:
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            entry = tarfile.TarInfo("file")
            entry.size = len(CONTENT)
            tar.addfile(entry, io.BytesIO(CONTENT.encode()))
        self.container.put_archive("/sandbox", archive.getvalue())
        assert CONTENT.encode() in b"".join(self.container.get_archive("/sandbox/file")[0])

    def teardown(self) -> None:
        self.container.remove(force=True)


class LlmSandbox(Peer):
    def __init__(self, image: str) -> None:
        import llm_sandbox

        self.library, self.image, self.folder = llm_sandbox, image, tempfile.TemporaryDirectory()

    def start(self) -> None:
        self.session = self.library.SandboxSession(
            image=self.image,
            keep_template=True,
            skip_environment_setup=True,
            runtime_configs={"network_mode": "none", "command": ["sh"], "volumes": [mount(self.folder.name)]},
        )
        self.session.open()

    def run(self, script: str) -> str:
        result = self.session.execute_command(f"sh -c {shlex.quote(script)}")
        assert result.exit_code == 0
        return str(result.stdout)

    def file(self) -> None:
        sent, received = Path(self.folder.name, "sent"), Path(self.folder.name, "received")
        sent.write_text(CONTENT)
        self.session.copy_to_runtime(str(sent), "/sandbox/file")
        self.session.copy_from_runtime("/sandbox/file", str(received))
        assert received.read_text() == CONTENT

    def teardown(self) -> None:
        self.session.close()


class SweRex(Peer):
    def __init__(self, image: str) -> None:
        from swerex.deployment.docker import DockerDeployment
        from swerex.runtime import abstract

        self.deploy, self.types, self.image = DockerDeployment, abstract, image
        self.wait, self.folder = asyncio.new_event_loop().run_until_complete, tempfile.TemporaryDirectory()

    def start(self) -> None:
        self.deployment = self.deploy(
            image=self.image,
            pull="never",
            python_standalone_dir=None,
            docker_args=["--volume", mount(self.folder.name)],
        )
        self.wait(self.deployment.start())
        self.runtime, self.has_session = self.deployment.runtime, False

    def run(self, script: str) -> str:
        command = self.types.Command(command=["sh", "-c", script], check=True)
        return str(self.wait(self.runtime.execute(command)).stdout)

    def shell(self) -> None:
        if not self.has_session:
            self.wait(self.runtime.create_session(self.types.CreateBashSessionRequest()))
            self.has_session = True
        assert (
            "hello"
            in self.wait(self.runtime.run_in_session(self.types.BashAction(command="echo hello"))).output
        )

    def file(self) -> None:
        self.wait(self.runtime.write_file(self.types.WriteFileRequest(path="/sandbox/file", content=CONTENT)))
        reply = self.wait(self.runtime.read_file(self.types.ReadFileRequest(path="/sandbox/file")))
        assert reply.content == CONTENT

    def teardown(self) -> None:
        self.wait(self.deployment.stop())


def docker_run(image: str) -> Peer:
    options = "docker run --rm --pull=never --log-driver=none --network=none --workdir=/w".split()
    return PerCommand(lambda folder: [*options, f"--volume={folder}:/w", image])


def bubblewrap(_: str) -> Peer:
    options = (
        "bwrap --unshare-all --die-with-parent --new-session --ro-bind / / --dev /dev --proc /proc".split()
    )
    return PerCommand(lambda folder: [*options, "--tmpfs", "/tmp", "--bind", folder, folder])


def codex(_: str) -> Peer:
    import codex_cli_bin

    program = str(Path(codex_cli_bin.__path__[0], "bin", "codex"))
    return PerCommand(lambda _: [program, "sandbox", "-P", ":workspace", "-C", ".", "--"])


PEERS: dict[str, Callable[[str], Peer]] = {
    "SWE-ReX": SweRex,
    "llm-sandbox": LlmSandbox,
    "docker-py": DockerPy,
    "docker run": docker_run,
    "bare bubblewrap": bubblewrap,
    "Codex": codex,
}


def main() -> None:
    # Whatever a peer prints must not be taken for an answer.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    peer = PEERS[sys.argv[1]](sys.argv[-1])
    for line in sys.stdin:
        step, count = line.split()
        seconds = []
        for _ in range(int(count)):
            start = time.perf_counter()
            try:
                getattr(peer, step)()
            except NotImplementedError:
                break
            seconds.append(time.perf_counter() - start)
        print(json.dumps(seconds), file=answers)


if __name__ == "__main__":
    main()
