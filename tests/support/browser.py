"""A headless Chromium that records every page error and blocks every non-local request."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright

DISABLED_FEATURES = "background-networking", "component-update", "sync", "quic", "gpu"


@contextmanager
def open_monitored_page():
    """Yield a page and a list that collects its errors and blocked requests."""
    executable = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    errors = []

    def block_external_request(route):
        url = urlsplit(route.request.url)
        if url.scheme == "file" or url.hostname in ("127.0.0.1", "localhost"):
            route.continue_()
        else:
            errors.append(f"request to {route.request.url}")
            route.abort()

    with sync_playwright() as playwright:
        flags = [f"--disable-{feature}" for feature in DISABLED_FEATURES]
        page = playwright.chromium.launch(executable_path=executable, args=flags).new_page()
        page.route("**/*", block_external_request)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda entry: entry.type == "error" and errors.append(entry.text))
        yield page, errors
