"""Reaching the staff pages, by plain requests and in a browser."""

import http.client
import re
import ssl
from contextlib import closing
from urllib.parse import urlencode

from sottovoce.net.pki.certificates import AUTHORITY_CERTIFICATE

PASSWORD = "a long enough pässword"


def call(served, path="/", form=None, authority=None, source="127.0.0.1", **headers):
    """A request that checks the page's certificate."""
    trust = ssl.create_default_context(cafile=authority or served.hub.folder / AUTHORITY_CERTIFICATE)
    options = {"context": trust, "source_address": (source, 0)}
    with closing(http.client.HTTPSConnection("127.0.0.1", served.address.staff, **options)) as line:
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        line.request("GET" if form is None else "POST", path, form and urlencode(form, doseq=True), named)
        answer = line.getresponse()
        answer.text = answer.read().decode()
    return answer


class Client:
    """Someone who is signed in."""

    def __init__(self, served, name):
        self._served = served
        self._cookie = call(served, "/sign-in", {"name": name, "password": PASSWORD}).headers["set-cookie"]
        self._token = re.search(r'name="token" value="(\w+)"', self.get("/password").text)[1]

    def get(self, path):
        return call(self._served, path, cookie=self._cookie)

    def post(self, path, **form):
        return call(self._served, path, form | {"token": self._token}, cookie=self._cookie)


def sign_in(page, url, name="nurse", password=PASSWORD):
    page.goto(url)
    page.get_by_label("Name").fill(name)
    page.get_by_label("Password").fill(password)
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Sign out").wait_for()
