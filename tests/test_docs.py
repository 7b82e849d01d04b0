"""The manual's Python runs as written. docs/extending.md has the rules for a page."""

import contextlib
import re
import runpy
import shutil
import tempfile
import textwrap
import warnings
from pathlib import Path

import pytest

import tfp_bdl as bdl
from tests import problems, processes

DOCS = problems.ROOT / "docs"
BLOCK = re.compile(
    r"^<!-- setup\n(?P<setup>.*?)^-->"
    r"|(?P<skip>^<!-- not run: [^\n]+ -->\n+)?"
    r"^(?P<indent> *)```(?:python|py)\n(?P<code>.*?)^(?P=indent)```",
    re.DOTALL | re.MULTILINE,
)
OWN_PROCESS = "<!-- own process -->"


def script_of(text):
    """The page's code, each line at its number in the page."""
    script = ""
    for block in BLOCK.finditer(text):
        group = "code" if block["setup"] is None else "setup"
        code = textwrap.dedent(block[group])
        if block["skip"]:
            compile(code, "a block that is not run", "exec")
        else:
            script += "\n" * (text.count("\n", 0, block.start(group)) - script.count("\n")) + code
    return script


def run_script(path):
    """Warnings are recorded: one that is raised could be caught, or lost on a thread of Keras's."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", bdl.BayesWarning)
        runpy.run_path(str(path))
    ours = [each for each in seen if issubclass(each.category, bdl.BayesWarning)]
    assert not ours, [f"line {each.lineno}: {each.message}" for each in ours]


def run_page(text, path):
    path.write_text(script_of(text))  # AutoGraph needs a file.
    if OWN_PROCESS in text:
        code = "import sys; from tests.test_docs import run_script; run_script(sys.argv[1])"
        result = processes.run_python(code, path)
        assert result.returncode == 0, result.stderr
    else:
        run_script(path)


def test_blocks_are_found_in_order():
    page = "<!-- setup\na\n-->\n```sh\nb\n```\n<!-- not run: why -->\n```python\nc\n```\n"
    page += "- item\n  ```python\n  d\n  ```"
    lines = dict(enumerate(script_of(page).splitlines(), 1))
    assert {number: line for number, line in lines.items() if line} == {2: "a", 13: "d"}


@pytest.mark.parametrize("comment", ["", OWN_PROCESS], ids=["here", "own process"])
def test_a_warning_of_ours_fails_a_page(comment, tmp_path):
    code = "import warnings, tfp_bdl\nwarnings.warn('planted', tfp_bdl.BayesWarning)"
    with pytest.raises(AssertionError, match="line 4: planted"):
        run_page(f"{comment}\n```python\n{code}\n```", tmp_path / "page.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in sorted(DOCS.rglob("*.md")) if script_of(page.read_text())],
    ids=lambda page: page.relative_to(DOCS).with_suffix("").as_posix(),
)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page.read_text(), tmp_path / f"{page.stem}_md.py")


if __name__ == "__main__":  # `make figures`: each tutorial saves its figure where it is run.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for page in sorted((DOCS / "tutorials").glob("*.md")):
            run_page(page.read_text(), Path(folder, f"{page.stem}_md.py"))
            shutil.copy(f"{page.stem}.png", DOCS / "images")
