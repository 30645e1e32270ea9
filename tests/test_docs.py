"""The manual's links lead somewhere, and its list of public names is the true one."""

import inspect
import re
from functools import reduce
from pathlib import Path

import pytest

import dfc
import dfc.models

CHECKOUT = Path(__file__).parents[1]
PAGES = [*sorted(CHECKOUT.glob("*.md")), CHECKOUT / "benchmarks/README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_api_page_lists_every_public_name():
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", prose(CHECKOUT / "docs/api.md")))))
    members = {name for owner in (dfc.Guard, dfc.ExportedGuard, dfc.Run) for name in vars(owner) if name[0] != "_"}
    assert {*dfc.__all__, *dfc.ood.__all__, *dfc.models.__all__, *members} - listed == set()


def test_the_api_page_gives_the_real_signatures():
    calls = dict(re.findall(r"^\| `([\w.]+)(\(.*\))` \|", prose(CHECKOUT / "docs/api.md"), flags=re.MULTILINE))
    methods = {name for name, member in vars(dfc.Guard).items() if name[0] != "_" and not isinstance(member, property)}
    assert methods <= {name.partition(".")[2] for name in calls}
    for name, shown in calls.items():
        owner, *path = ["guard", "__call__"] if name == "guard" else name.split(".")
        real = inspect.signature(reduce(getattr, path, dfc if owner == "dfc" else dfc.Guard)).parameters.values()
        plain = inspect.Signature([one.replace(annotation=one.empty) for one in real if one.name != "self"])
        assert shown == str(plain).replace("'", '"'), name
