"""Headless Chromium, driven through ChromeDriver's HTTP interface."""

import http.client
import json
import os
import re
import shutil

from tests.support.processes import PATIENCE, Process

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]


class Browser:
    def __init__(self, directory):
        self._directory = directory
        self._driver = Process(["chromedriver", "--port=0"], directory / "driver")

    def start(self):
        self._driver.wait_for("started successfully")
        self._port = int(re.search(r"successfully on port (\d+)", self._driver.output)[1])
        options = {
            "binary": shutil.which("chromium"),
            "args": [*FLAGS, f"--user-data-dir={self._directory}/profile"],
        }
        wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "ALL"}}
        self._prefix = "/session"
        self._prefix += "/" + self._post("", capabilities={"alwaysMatch": wanted})["sessionId"]

    def _post(self, path, **body):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE)
        try:
            connection.request("POST", self._prefix + path, json.dumps(body))
            reply = connection.getresponse()
            value = json.load(reply)["value"]
        finally:
            connection.close()
        assert reply.status == 200, value
        return value

    def _emulate(self, command, **params):
        self._post("/goog/cdp/execute", cmd=f"Emulation.{command}", params=params)

    def open(self, html, width=1200, scheme="light"):
        page = self._directory / "page.html"
        page.write_text(html, encoding="utf-8")
        self._emulate("setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False)
        self._emulate("setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self._post("/url", url=page.as_uri())

    def evaluate(self, expression):
        return self._post("/execute/sync", script=f"return {expression}", args=[])

    def each(self, selector, expression="e.textContent.trim()"):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {expression})")

    def complaints(self):
        return self._post("/se/log", type="browser")

    def close(self):
        self._driver.close()
