"""Gives the site the repository's layout, so that a page's relative links work in both.

MkDocs sees only docs/, but the pages also link to the README, the examples and the headers.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parents[1]
RELATIVE_LINK = re.compile(r"\]\(([\w./-]+)[#)]")
LANGUAGES = {".py": "python", ".sh": "sh"} | dict.fromkeys([".hpp", ".cpp", ".cuh", ".cu"], "cpp")


class SourcePage(File):
    """A page that shows a source file, which a browser would otherwise download, or a folder."""

    def __init__(self, path: Path, config: MkDocsConfig) -> None:
        name = path.relative_to(ROOT).as_posix()
        super().__init__(
            name,
            None,
            config.site_dir,
            use_directory_urls=False,
            dest_uri=f"{name}.html",
            inclusion=InclusionLevel.NOT_IN_NAV,
        )
        if path.is_dir():
            body = "\n".join(f"- [{e.name}]({path.name}/{e.name})" for e in links_of(path))
        else:
            body = f"````{LANGUAGES.get(path.suffix, 'text')}\n{path.read_text()}````"
        settings = "hide: [navigation, toc]\nsearch: {exclude: true}"
        self.content_string = f"---\n{settings}\n---\n# {name}\n\n{body}\n"

    def is_documentation_page(self) -> bool:
        return True


def links_of(path: Path) -> Iterator[Path]:
    """A folder's entries, or a page's targets. MkDocs itself reports those that are missing."""
    if path.is_dir():
        yield from sorted(path.glob("[!._]*"))
    elif path.suffix == ".md":
        targets = ((path.parent / to).resolve() for to in RELATIVE_LINK.findall(path.read_text()))
        yield from (to for to in targets if to.exists() and ROOT in to.parents)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Replaces the files of docs/ with those, the README and all that they lead to."""
    manual = [file for file in files if file.src_dir == config.docs_dir]
    for file in manual:
        files.remove(file)
    waiting = [ROOT / "README.md", *(Path(config.docs_dir, file.src_uri) for file in manual)]
    while waiting:
        path = waiting.pop().resolve()
        name = path.relative_to(ROOT).as_posix()
        if name in files.src_uris:
            continue
        if path.suffix in (".md", ".png", ".svg", ".css"):
            files.append(File(name, str(ROOT), config.site_dir, use_directory_urls=False))
        else:
            files.append(SourcePage(path, config))
        waiting.extend(links_of(path))
    return files
