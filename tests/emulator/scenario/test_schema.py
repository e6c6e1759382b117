import json
import re
from pathlib import Path

from banditfleet.scenario.loading import json_schema

DOCS = Path(__file__).parents[3] / "docs"


def test_the_published_schema_is_current():
    published = json.loads((DOCS / "schemas" / "scenario.json").read_text())
    assert published == json_schema(), "replace it with the one that `banditfleet init` writes"


def test_the_manual_lists_every_key():
    pages = [
        (DOCS / "reference" / name).read_text(encoding="utf-8")
        for name in ("scenarios.md", "noise.md")
    ]
    listed = set(re.findall(r"`\[*(\w+)", "".join(pages)))
    tables = json_schema()["definitions"].values()
    assert {key for table in tables for key in table["properties"]} <= listed
