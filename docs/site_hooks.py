"""Turns pages that are written for a repository into a site. mkdocs.yml names this file."""

import importlib
import os
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
LINK = re.compile(r"(?<=\]\()(?!http|#)([^)#]+)")


def place_of(path):
    """A file outside docs/ gets a page, so that links to it lead somewhere."""
    if path == ROOT / "README.md":
        return Path("index.md")
    if path.is_relative_to(ROOT / "docs"):
        return path.relative_to(ROOT / "docs")
    return Path("repository", f"{path.relative_to(ROOT)}".removesuffix(".md") + ".md")


def links_of(path):
    return [(path.parent / x).resolve() for x in LINK.findall(path.read_text("utf-8"))]


def relinked(text, path):
    def on_the_site(link):
        target = place_of((path.parent / link[1]).resolve())
        return Path(os.path.relpath(target, place_of(path).parent)).as_posix()

    return LINK.sub(on_the_site, text)


def page_of(path):
    if path.suffix == ".md":
        return relinked(path.read_text("utf-8"), path)
    code = f"````{'python' * (path.suffix == '.py')}\n{path.read_text('utf-8')}````"
    return f"---\nsearch:\n  exclude: true\n---\n# `{path.relative_to(ROOT)}`\n\n{code}"


def on_files(files, config):
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    for path in {ROOT / "README.md", *(x for page in pages for x in links_of(page))}:
        if not path.is_relative_to(ROOT / "docs"):
            files.append(File.generated(config, place_of(path).as_posix(), content=page_of(path)))
    return files


def docstrings(comment):
    """A module stands for its public names."""
    paths = []
    for name in comment[1].split():
        if name.rpartition(".")[2].islower():
            module = importlib.import_module(name)
            members = [getattr(module, x) for x in module.__all__ if not x.startswith("_")]
            paths += [f"{x.__module__}.{x.__name__}" for x in members]
        else:
            paths.append(name)
    return "\n\n".join(f"::: {path}" for path in paths)


def on_page_markdown(markdown, page, config, files):
    if page.file.generated_by:
        return markdown
    markdown = relinked(markdown, Path(page.file.abs_src_path).resolve())
    return re.sub(r"<!-- docstrings: (.*) -->", docstrings, markdown)
