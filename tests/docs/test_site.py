"""The manual builds into a site. MkDocs checks its links, and those of the README and changelog."""

import re
from pathlib import Path

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort

ROOT = Path(__file__).parents[2]


def built(site, **changes):
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(site), **changes))
    return site


def test_the_site_has_no_broken_link_and_loads_nothing_from_another_host(tmp_path):
    site = built(tmp_path)
    for path in "readme", "CHANGELOG", "examples/drift.toml":
        assert (site / "repository" / path / "index.html").is_file()
    for page in site.rglob("index.html"):
        html = page.read_text(encoding="utf-8")
        assert not re.findall(r'<(?:script|link|img)[^>]*="(?:https?:)?//[^>]*', html), page


@pytest.fixture
def build_with_link(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/a.toml").write_text("# [not a link](index.md)\nh = 3\n")
    (tmp_path / "NEWS.md").write_text("# The `--set` option\n[Back](docs/index.md#home)\n")

    def build_with(link):
        (tmp_path / "docs/index.md").write_text(f"# Home\n[A link]({link})\n")
        return built(tmp_path / "site", docs_dir=str(tmp_path / "docs"), nav=["index.md"])

    return build_with


@pytest.mark.parametrize(
    ("link", "on_site", "text"),
    [
        ("../examples/a.toml", "repository/examples/a.toml/", "[not a link](index.md)"),
        ("../examples", "repository/examples/", 'href="a.toml/"'),
        ("../NEWS.md#the---set-option", "repository/NEWS/", 'href="../../#home"'),
    ],
)
def test_a_link_out_of_the_manual_leads_to_a_page(build_with_link, link, on_site, text):
    site = build_with_link(link)
    assert f'href="{on_site}' in (site / "index.html").read_text(encoding="utf-8")
    assert text in (site / on_site / "index.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("link", ["gone.md", "#gone", "../examples/gone.toml", "../NEWS.md#gone"])
def test_a_broken_link_fails_the_build(build_with_link, link):
    with pytest.raises(Abort):
        build_with_link(link)


def test_the_home_page_lists_every_page():
    docs = ROOT / "docs"
    home = (docs / "index.md").read_text(encoding="utf-8")
    assert [p for p in docs.glob("*/*.md") if f"({p.relative_to(docs)})" not in home] == []


def test_every_page_that_the_source_names_exists():
    sources = ROOT.glob("*/banditfleet*/**/*.py")
    named = {page for path in sources for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).is_file()] == []
