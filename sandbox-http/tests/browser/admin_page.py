"""Drives the admin page in headless Chromium, against `sandbox serve` on the real Docker daemon.

Usage: admin_page.py SANDBOX_BINARY [SCREENSHOT_FOLDER]

The browser reaches the server through a gateway of this script's own. That puts the page under a path
prefix, plays the model for the wizard, and can present the caller as a reader.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.remote.webelement import WebElement
from selenium.webdriver.support.wait import WebDriverWait

PREFIX = "/tools/sandboxes"
MARKUP = "<img src=x onerror=alert(1)> $& {}"
DRAFT = {
    "id": "pdf-reports",
    "name": "PDF reports",
    "description": "Runs the Python tests and renders reports",
    "base": "python",
    "packages": ["poppler-utils", "font-dejavu"],
    "toolchains": ["python"],
    "workload": "builds",
    "reasons": "The tests need Python, and poppler-utils handles the PDF files.",
}


class Listener(ThreadingHTTPServer):
    # The default of 5 is less than the connections that a browser opens at once.
    request_queue_size = 128


class Gateway(BaseHTTPRequestHandler):
    upstream = ""
    as_reader = False

    def forward(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/v1/chat/completions":
            return self.reply({"choices": [{"message": {"content": json.dumps(DRAFT)}}]})
        if not self.path.startswith(PREFIX):
            return self.send_error(404)
        connection = HTTPConnection(self.upstream)
        connection.request(self.command, self.path.removeprefix(PREFIX), body, dict(self.headers))
        response = connection.getresponse()
        if self.as_reader and self.path.endswith("/sandbox-profiles"):
            return self.reply(json.load(response) | {"role": "reader"})
        self.send_response(response.status)
        for name, value in response.getheaders():
            if name != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        while chunk := response.read1():
            self.wfile.write(chunk)

    def reply(self, value: object) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, format: str, *arguments: object) -> None:
        pass

    do_GET = do_POST = do_PUT = do_DELETE = forward


class Page:
    def __init__(self, driver: webdriver.Chrome, shots: Path | None) -> None:
        self.driver, self.shots = driver, shots

    def until(self, what: str, holds: Callable[[], object]) -> None:
        wait = WebDriverWait(self.driver, 180, 0.05, [StaleElementReferenceException])
        wait.until(lambda _: holds(), f"never saw {what}")

    def all(self, selector: str) -> list[WebElement]:
        return self.driver.find_elements("css selector", selector)

    def one(self, selector: str) -> WebElement:
        wait = WebDriverWait(self.driver, 180, 0.05)
        return wait.until(lambda _: self.all(selector), f"never saw {selector}")[0]

    def sees(self, selector: str, text: str) -> None:
        self.until(f"{text!r} in {selector}", lambda: any(text in each.text for each in self.all(selector)))

    def click(self, selector: str) -> None:
        # The list is drawn again whenever it changes, so the element is looked up for each attempt.
        self.until(selector, lambda: self.one(selector).click() is None)

    def fill(self, **fields: str) -> None:
        for name, text in fields.items():
            self.one(f"[name={name}]").send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.DELETE, text)

    def press(self, *keys: str) -> None:
        ActionChains(self.driver).send_keys(*keys).perform()

    def closed(self) -> None:
        self.until("no dialog", lambda: not self.all("dialog"))

    def escape(self) -> None:
        self.press(Keys.ESCAPE)
        self.closed()

    def screen(self, width: int, height: int, scheme: str = "light") -> None:
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def look(self, name: str) -> None:
        """Checks that nothing scrolls sideways and that no message is missing, and keeps a picture."""
        overflows = (
            "return [...document.querySelectorAll('html, .body')].some(e => e.scrollWidth > e.clientWidth)"
        )
        if self.shots:
            self.driver.save_screenshot(str(self.shots / f"{name}.png"))
        assert not self.driver.execute_script(overflows), name
        text = self.one("body").text
        assert not any(
            key in text for key in ("undefined", "state.", "column.", "field.", "sandbox.profile")
        ), text


def build_a_profile(page: Page, id: str, name: str, words: dict[str, str]) -> None:
    """Creates a profile, mends a flagged line, builds, watches the log and finds the digest."""
    row, language = f"[data-key={id}]", words["language"]
    page.click("[data-action=new]")
    page.sees("dialog h2", words["new"])
    page.fill(
        id=id, name=name, description=words["description"], toolchains="python, c", memory="lots", cpus="1,5"
    )
    page.click("[name=source][value=dockerfile]")
    lines = [
        "FROM sandbox-runner-test:debian",
        "ADD tools.tar /opt",
        f"RUN echo {id}-$((6 * 7)) && python3 --version # {secrets.token_hex(4)}",
    ]
    page.fill(dockerfile_override="\n".join(lines))
    page.sees(".problems", words["line"])
    assert page.all(".lines > div").index(page.one(".flagged")) == 1
    page.look(f"{language}-flagged")

    page.fill(dockerfile_override="\n".join(lines[::2]))
    page.click("dialog footer .primary")
    page.sees("#field-memory-error", words["not a size"])
    page.look(f"{language}-invalid")
    assert not page.all(".flagged") and page.driver.switch_to.active_element == page.one("[name=memory]")
    page.fill(memory="1g" + Keys.ENTER)
    page.closed()
    page.sees(row, words["not built"])

    page.click(f"{row} [data-action=build]")
    page.sees(".log", f"{id}-42")
    page.sees(".notice.good", "sha256:")
    digest = page.one(".notice.good code").text
    page.look(f"{language}-build")
    page.escape()
    page.sees(row, words["ready"])
    page.sees(row, digest[:19])
    page.until("the focus back in its row", lambda: page.all(f"{row} :focus"))
    page.until("no toast", lambda: not page.one("#toast").text)
    page.look(f"{language}-catalogue")

    page.click(f"{row} [data-action=history]")
    page.sees(".records", digest[:19])
    page.look(f"{language}-history")
    page.click(".records .link")
    page.sees(".log", f"{id}-42")
    page.press(Keys.ESCAPE)
    page.until("the log closed", lambda: not page.all(".log"))
    page.escape()


def tour(page: Page, url: str, token: str) -> None:
    page.screen(1280, 900)
    page.driver.get(f"{url}/admin")
    page.fill(token="wrong" + Keys.ENTER)
    page.sees(".error", "not accepted")
    page.look("sign-in")
    page.driver.get(f"{url}/admin/#token={token}")
    page.sees("[data-key=node]", "Not built")
    assert token not in page.driver.current_url

    english = {
        "new": "New profile",
        "line": "Line 2",
        "not built": "Not built",
        "ready": "Ready",
        "not a size": "is not a size",
    }
    build_a_profile(
        page, "native", "Native modules", english | {"language": "en", "description": "Python with gcc"}
    )

    # The wizard, from the keyboard alone.
    page.one("[data-action=audit]").send_keys(Keys.TAB)
    page.press(Keys.ENTER)
    page.one("[name=work]")
    page.press("Run our tests and make PDF reports", Keys.TAB, Keys.TAB, Keys.ENTER)
    page.sees(".notice", DRAFT["reasons"])
    assert not page.all("[data-key=pdf-reports]")
    page.click("summary")
    page.sees("details pre", "poppler-utils")
    page.click("[name=docker_socket]")
    page.sees(".socket", "root on the host")
    page.look("draft")
    page.fill(name=MARKUP + Keys.ENTER)
    page.closed()
    page.sees("[data-key=pdf-reports]", MARKUP)
    page.sees("[data-key=pdf-reports] .tag", "root on the host")
    page.click("[data-key=pdf-reports] [data-action=delete]")
    page.sees("dialog h2", MARKUP)
    assert not page.all("main img, dialog img")
    page.look("delete")
    page.click("dialog .danger")
    page.closed()
    page.until("the row gone", lambda: not page.all("[data-key=pdf-reports]"))

    page.click("[data-action=new]")
    page.fill(id="outside")
    page.click("[name=source][value=image]")
    page.fill(image="registry.example.com/tools:1" + Keys.ENTER)
    page.sees("#field-image-error", "tools:1")
    page.fill(image=f"registry.example.com/tools@sha256:{'5e' * 32}{Keys.ENTER}")
    page.closed()
    page.sees("[data-key=outside]", "Image missing")

    page.click("[data-key=node] [data-action=edit]")
    assert not page.all("dialog [name=id]")
    page.fill(memory="3g" + Keys.ENTER)
    page.closed()
    # A click is lost if the list is drawn again in the middle of it, so this must wait for the new value.
    page.sees("[data-key=node]", "3 GiB")
    page.click("[data-action=audit]")
    page.sees(".records tbody tr", "Memory")
    page.look("audit")
    page.escape()

    page.click("[data-action=ru]")
    russian = {
        "new": "Новый профиль",
        "line": "ADD запрещён",
        "not built": "Не собран",
        "ready": "Готов",
        "not a size": "не размер",
    }
    build_a_profile(page, "reports", "Отчёты", russian | {"language": "ru", "description": "Сборка отчётов"})

    page.screen(360, 780, "dark")
    page.look("narrow")
    page.click("[data-key=reports] [data-action=edit]")
    page.look("narrow-editor")
    page.fill(name="Typed")
    page.press(Keys.ESCAPE)
    page.sees("dialog footer", "Esc")
    page.escape()

    Gateway.as_reader = True
    page.screen(1280, 900, "dark")
    page.driver.refresh()
    page.sees(".who", "только чтение")
    assert {each.get_attribute("data-action") for each in page.all("main button")} == {"audit", "history"}
    page.look("reader")

    # Refusals show up as failed loads, which the steps above provoke on purpose.
    faults = [entry for entry in page.driver.get_log("browser") if entry["source"] != "network"]
    assert not faults, faults


@contextmanager
def chromium(folder: str) -> Iterator[webdriver.Chrome]:
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or sys.exit("install chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    # The browser may reach nothing but loopback. Its own sandbox does not start as root.
    flags = "--headless --no-sandbox --no-proxy-server --disable-gpu --disable-dev-shm-usage --lang=en-US"
    for flag in [*flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]:
        options.add_argument(flag)
    options.add_argument(f"--user-data-dir={folder}/browser")
    service = webdriver.ChromeService(shutil.which("chromedriver") or sys.exit("install chromium-driver"))
    with webdriver.Chrome(options, service) as driver:
        yield driver


def remove_images(prefix: str) -> None:
    listing = ["docker", "images", "--format", "{{.Repository}}:{{.Tag}}", f"{prefix}-*"]
    if tags := subprocess.check_output(listing, text=True).split():
        subprocess.run(["docker", "rmi", *tags], stdout=subprocess.DEVNULL, check=False)


def main(binary: str, shots: str | None = None) -> None:
    os.environ["no_proxy"] = "localhost,127.0.0.1"
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        gateway = stack.enter_context(Listener(("127.0.0.1", 0), Gateway))
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        stack.callback(gateway.shutdown)
        origin, tag_prefix = f"http://127.0.0.1:{gateway.server_port}", f"page-test-{secrets.token_hex(4)}"
        stack.callback(remove_images, tag_prefix)
        settings = {
            "SANDBOX_HOME": home,
            "SANDBOX_MODEL_URL": f"{origin}/v1",
            "SANDBOX_MODEL_NAME": "scripted",
            "SANDBOX_CATALOG_TAG_PREFIX": tag_prefix,
            "SANDBOX_CATALOG_ALLOW_DOCKER_SOCKET": "true",
        }
        serve = [binary, "serve", "--port", "0", "--json"]
        server = stack.enter_context(
            subprocess.Popen(serve, env=os.environ | settings, stdout=subprocess.PIPE)
        )
        stack.callback(server.terminate)
        assert server.stdout
        started = json.loads(server.stdout.readline())
        Gateway.upstream = started["url"].removeprefix("http://")

        page = Page(stack.enter_context(chromium(home)), Path(shots) if shots else None)
        try:
            tour(page, origin + PREFIX, started["token"])
        except Exception:
            print(page.one("body").text, page.driver.get_log("browser"), file=sys.stderr)
            raise
    print("the admin page works")


if __name__ == "__main__":
    main(*sys.argv[1:])
