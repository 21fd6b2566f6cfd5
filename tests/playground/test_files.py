"""How the page is served. These need no browser."""

import re

import httpx
import pytest

from tokenline.api.playground import PATHS


@pytest.mark.parametrize("path", ["/", "/chat/"])
def test_near_addresses_lead_to_the_page_and_keep_a_prefix(fake, path):
    location = httpx.get(fake.url + path).headers["location"]
    assert httpx.URL(f"{fake.url}/prefix{path}").join(location) == f"{fake.url}/prefix/chat"


def test_the_policy_allows_nothing_inline_or_from_another_site(fake):
    policy = httpx.get(f"{fake.url}/chat").headers["content-security-policy"]
    sources = dict(rule.split(" ", 1) for rule in policy.split("; "))
    assert sources["default-src"] == "'none'"
    assert sources.pop("require-trusted-types-for") == "'script'"
    assert sources.pop("img-src") == "'self' blob:"  # attached images
    assert set(sources.values()) == {"'none'", "'self'"}


def test_every_file_is_served_and_used(fake):
    files = {
        path: httpx.get(fake.url + path).raise_for_status().text for path in PATHS - {"/", "/chat/"}
    }
    named = re.findall(r'"(?:chat|\.)/([\w./-]+)"', "".join(files.values()))
    assert {f"/chat/{name}" for name in named} == files.keys() - {"/chat"}


@pytest.mark.parametrize("path", ["/chat/missing.js", "/chat/..%2Fsettings.py"])
def test_no_other_file_is_served(fake, path):
    assert httpx.get(fake.url + path).json()["error"]["code"] == "no_route"
