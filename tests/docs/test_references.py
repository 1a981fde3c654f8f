"""Whatever the docs point at must exist: pages, headings, source files and modules."""

import re

import pytest

from tests.docs.pages import DOCS, FENCE, PAGES, ROOT

SOURCE_FOLDERS = ("singa_py", "workers", "server", "launch", "configs", "benchmarks", "tests")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The target, file and anchor of each relative link."""
    for target in re.findall(r'(?:\]\(|href="|src=")([^)"\s]+)', prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield target, (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        target
        for target, file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


def missing_paths(page):
    """Paths from the root that name nothing, and Python files whose path ends no source file's."""
    text = page.read_text("utf-8")
    folders = "|".join([*SOURCE_FOLDERS, "docs"])
    from_root = {
        path.rstrip(".") for path in re.findall(rf"(?<![\w/.-])(?:{folders})/[\w./-]*", text)
    }
    missing = {path for path in from_root if not (ROOT / path).exists()}
    sources = [str(file) for name in SOURCE_FOLDERS for file in (ROOT / name).rglob("*.py")]
    for path in re.findall(r"`([\w/]+\.py)`", text):
        if not any(source.endswith(f"/{path}") for source in sources):
            missing.add(path)
    return sorted(missing)


def missing_modules(page):
    """The project's modules that follow `python -m` and cannot be run."""
    modules = re.findall(
        r"python -m ((?:singa_py|benchmarks|tests)[\w.]*)", page.read_text("utf-8")
    )

    def can_run(module):
        path = ROOT / module.replace(".", "/")
        return path.with_suffix(".py").is_file() or (path / "__main__.py").is_file()

    return [module for module in modules if not can_run(module)]


@each_page
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


@each_page
def test_source_paths_and_modules_exist(page):
    assert missing_paths(page) == []
    assert missing_modules(page) == []


def test_the_checks_find_what_is_missing(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `good` one\n[a](#a-good-one) [b](#bad) [c](absent.md) [d](https://example.org)\n"
        "`singa_py/tree.py` `singa_py/absent/` `tree.py` `graph/absent.py`\n"
        "`python -m singa_py` `python -m benchmarks.absent`\n"
    )
    assert broken_links(page) == ["#bad", "absent.md"]
    assert missing_paths(page) == ["graph/absent.py", "singa_py/absent/"]
    assert missing_modules(page) == ["benchmarks.absent"]


def test_the_contents_list_every_page():
    contents = DOCS / "README.md"
    listed = {file for _, file, _ in links(contents)}
    assert set(DOCS.rglob("*.md")) - listed == {contents}


def test_pages_that_the_source_names_exist():
    sources = [file for name in SOURCE_FOLDERS for file in (ROOT / name).rglob("*.py")]
    named = {
        page
        for file in sources
        for page in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))
    }
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []
