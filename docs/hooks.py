"""MkDocs hooks that let the manual link to any file or folder of the repository.

In a clone, a link to `../../examples/drift.toml` just works. The site holds only `docs/`, so each
target outside it gets a page under `repository/`, and the link is pointed at that page. A link
whose target is missing is left alone, for MkDocs to report.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

# The target in `[text](target#anchor)` or in `[label]: target#anchor`, unless it is a URL.
LINK = re.compile(r"(?:(?<=\]\()|(?<=\]: ))[\w./-]+(?=[)#\n])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    docs = Path(config.docs_dir).resolve()
    waiting = [docs / file.src_uri for file in files.documentation_pages()]
    done = set()
    while waiting:
        if (path := waiting.pop()) in done:
            continue
        done.add(path)
        text, targets = relinked(markdown_of(path, docs.parent), path, docs)
        waiting += [target for target in targets if not target.is_relative_to(docs)]
        uri = site_uri(path, docs)
        if path.is_relative_to(docs):
            files.src_uris[uri].content_string = text
        else:
            hidden = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, uri, content=text, inclusion=hidden))
    return files


def site_uri(path: Path, docs: Path) -> str:
    if path.is_relative_to(docs):
        return path.relative_to(docs).as_posix()
    name = path.relative_to(docs.parent).as_posix().removesuffix(".md")
    if path.name == "README.md":  # MkDocs would take it for the index of its folder
        name = name.lower()
    return f"repository/{name}.md"


def markdown_of(path: Path, root: Path) -> str:
    """A Markdown file as it is, any other file as a block of code, and a folder as a list."""
    if path.suffix == ".md":
        return path.read_text(encoding="utf-8")
    top = f"---\nsearch:\n  exclude: true\n---\n\n# `{path.relative_to(root).as_posix()}`\n\n"
    if path.is_dir():
        names = sorted(entry.name for entry in path.iterdir())
        shown = (name for name in names if name != "__pycache__" and not name.startswith("."))
        return top + "".join(f"- [`{name}`]({path.name}/{name})\n" for name in shown)
    return f"{top}`````{path.suffix[1:]}\n{path.read_text(encoding='utf-8')}\n`````\n"


def relinked(text: str, path: Path, docs: Path) -> tuple[str, list[Path]]:
    """The page with its links as the site needs them, and the files that they lead to."""
    if path.is_file() and path.suffix != ".md":
        return text, []
    targets = []

    def on_site(link: re.Match[str]) -> str:
        target = (path.parent / link[0]).resolve()
        if not (target.exists() and target.is_relative_to(docs.parent)):
            return link[0]
        targets.append(target)
        return os.path.relpath(site_uri(target, docs), Path(site_uri(path, docs)).parent)

    return LINK.sub(on_site, text), targets
