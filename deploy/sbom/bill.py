"""Prints a CycloneDX bill of the Debian and Python packages of the system that it runs in."""

import json
import platform
import re
from collections.abc import Iterator
from email.parser import HeaderParser
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Any
from urllib.parse import quote

DPKG = Path("/var/lib/dpkg")

Component = dict[str, Any]


def component(name: str, release: str, purl: str) -> Component:
    return {"type": "library", "name": name, "version": release, "purl": purl}


def debian_packages() -> Iterator[Component]:
    # A distroless image has a file for each package in place of the one list.
    for path in [*DPKG.glob("status"), *DPKG.glob("status.d/*")]:
        for fields in map(HeaderParser().parsestr, path.read_text().split("\n\n")):
            if name := fields["Package"]:
                vendor, release = platform.freedesktop_os_release()["ID"], fields["Version"]
                purl = f"pkg:deb/{vendor}/{quote(name)}@{quote(release, safe=':')}"
                yield component(name, release, f"{purl}?arch={fields['Architecture']}")


def python_packages() -> Iterator[Component]:
    for found in distributions():
        name = re.sub(r"[-_.]+", "-", found.name).lower()
        described = component(name, found.version, f"pkg:pypi/{name}@{quote(found.version)}")
        for expression in found.metadata.get_all("License-Expression", []):
            described["licenses"] = [{"expression": expression}]
        if name != "gpulet":
            yield described


def bill() -> dict[str, Any]:
    by_purl = {each["purl"]: each for each in (*debian_packages(), *python_packages())}
    subject = {"type": "container", "name": "gpulet", "version": version("gpulet")}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": {"component": subject},
        "components": [by_purl[purl] for purl in sorted(by_purl)],
    }


if __name__ == "__main__":
    print(json.dumps(bill(), indent=2))
