"""Drives a headless Chromium over the DevTools protocol's pipes, so that no port is opened."""

import json
import os
import select
import shutil
import signal
import subprocess
from contextlib import suppress

PROGRAM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
_PATIENCE_S = 120
_FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # CI runs as root, and the only pages are the tests' own
    "--no-first-run",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


class Chromium:
    """One tab. `events` are those since the last `open`."""

    def __init__(self, profile):
        # Chromium reads commands from descriptor 3 and answers on 4.
        wired = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null'
        self._process = subprocess.Popen(
            ["sh", "-c", wired, "sh", PROGRAM, *_FLAGS, f"--user-data-dir={profile}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._buffer, self._calls, self._session, self.events = b"", 0, {}, []

    def __enter__(self):
        try:
            target = self.call("Target.createTarget", url="about:blank")
            self._session = self.call("Target.attachToTarget", **target, flatten=True)
            for domain in ("Page", "Runtime", "Log", "Network"):
                self.call(f"{domain}.enable")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.__exit__(None, None, None)

    def call(self, method, **params):
        self._calls += 1
        message = {"id": self._calls, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (answer := self._receive()).get("id") != self._calls:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def open(self, path, scheme="light", width=1200):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.events.clear()
        loader = self.call("Page.navigate", url=path.as_uri())["loaderId"]
        self.call("Page.setLifecycleEventsEnabled", enabled=True)
        while not any(
            (event["loaderId"], event["name"]) == (loader, "load")
            for event in self.seen("Page.lifecycleEvent")
        ):
            self._receive()

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def seen(self, *methods):
        return [event["params"] for event in self.events if event["method"] in methods]

    def _receive(self):
        while b"\0" not in self._buffer:
            assert select.select([self._process.stdout], [], [], _PATIENCE_S)[0], "no answer"
            data = os.read(self._process.stdout.fileno(), 1 << 20)
            assert data, "Chromium has ended"
            self._buffer += data
        data, _, self._buffer = self._buffer.partition(b"\0")
        message = json.loads(data)
        if "method" in message:
            self.events.append(message)
        return message
