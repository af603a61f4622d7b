"""The project around the code: its layers, its docs, and its packages."""

import inspect
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from harness import ROOT, python

import tilemm as tm
import tilemm.jax
import tilemm.torch
from tilemm.plan.target import TYPICAL

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("line", ["import tilemm", "from tilemm.runtime import binding", "import tilemm.ir.values"])
def test_the_import_contracts_see_an_import_that_goes_upwards(line, tmp_path):
    shutil.copytree(ROOT / "src/tilemm", tmp_path / "tilemm")
    with open(tmp_path / "tilemm/ir/graph.py", "a") as file:
        file.write(f"{line}\n")
    script = "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(sys.argv[1]))"
    done = python("-c", script, ROOT / "pyproject.toml", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert done.returncode == 1 and "BROKEN" in done.stdout, done.stdout + done.stderr


def test_the_api_page_shows_each_signature_as_it_is():
    def shown(function):
        return {name: (one.kind, one.default) for name, one in inspect.signature(function).parameters.items()}

    names = {"tm": tm, "tilemm": tilemm}
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    calls = re.findall(r"`((?:tm|tilemm)\.[\w.]+)\((.*?)\)`", " ".join(rows))
    assert len(calls) > 20
    wrong = []
    for name, parameters in calls:
        documented, real = shown(eval(f"lambda {parameters}: 0")), shown(eval(name, names))
        if not documented.items() <= real.items():
            wrong.append(f"{name}{inspect.signature(eval(name, names))}")
    assert not wrong, "\n".join(wrong)


def test_compare_builds_can_plan_every_suite(monkeypatch):
    pytest.importorskip("elftools")
    import compare_builds

    monkeypatch.setattr(compare_builds, "SUITES", {name: cases[:1] for name, cases in compare_builds.SUITES.items()})
    plans = dict(compare_builds.plans(TYPICAL[80]))
    assert {name.partition(":")[0] for name in plans} == {*compare_builds.SUITES, "programs"}
    assert any(name.endswith("backward pass") for name in plans)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_every_example_in_the_docs_runs(page):
    for module in set(re.findall(r"^import (\w+)", page.read_text(), re.MULTILINE)) - {"tilemm"}:
        pytest.importorskip(module)
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(example, page.name, "exec"), namespace)


def test_the_figures_in_the_docs_are_those_that_were_stored():
    with_current_figures = runpy.run_path(str(ROOT / "tools/write_figures.py"))["with_current_figures"]
    assert sum(page.read_text().count("<!-- figures: ") for page in PAGES) > 10
    for page in PAGES:
        assert with_current_figures(page.read_text()) == page.read_text(), f"{page.name}: run tools/write_figures.py"


def test_every_command_in_the_reference_runs(tmp_path):
    for name, shape in {"A": (8, 16), "B": (16, 4), "bias": (4,)}.items():
        np.save(tmp_path / f"{name}.npy", np.ones(shape, np.float32))
    lines = re.findall(r"^tilemm ([^#\n]*)", (ROOT / "docs/commands.md").read_text(), re.MULTILINE)
    assert len(lines) > 4
    for line in lines:
        cache = {"TILEMM_CACHE_DIR": str(tmp_path)} if "cache" in line else {}
        done = python("-m", "tilemm", *shlex.split(line), cwd=tmp_path, **cache)
        assert done.returncode == 0, (line, done.stderr)
    assert (np.load(tmp_path / "C.npy") == 33).all()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"


def test_the_source_files_that_the_docs_name_exist():
    files = [path.as_posix() for folder in ("src", "tests", "tools") for path in (ROOT / folder).rglob("*.*")]
    for page in PAGES:
        for name in re.findall(r"`([\w/]+\.(?:py|cuh|c|cpp))`", page.read_text()):
            assert any(file.endswith(f"/{name}") for file in files), f"{page.name}: {name}"


def test_the_changelog_begins_with_this_version():
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == tm.__version__


def test_every_public_name_is_in_the_reference():
    assert set(tm.__all__) <= set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))


def run(*command, cwd, **settings):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | settings
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_installed_in_every_way_it_runs_bench(tmp_path):
    source, bin_folder = tmp_path / "source", tmp_path / "environment/bin"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    shutil.copytree(ROOT / "scripts", source / "scripts")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for step in (["init"], ["add", "."], ["commit", "-m", "The package"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *step, cwd=source)

    run(sys.executable, "-m", "venv", "environment", cwd=tmp_path)
    run(bin_folder / "pip", "wheel", "--no-deps", source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    files = {path.relative_to(source / "src").as_posix() for path in (source / "src").rglob("*") if path.is_file()}
    assert files <= set(zipfile.ZipFile(wheel).namelist())
    assert "-cp311-abi3-" in wheel.name
    for requirement, compiler, launcher in (
        ([wheel], "false", "built"),
        ([f"git+{source.as_uri()}"], "cc", "built"),
        ([source], "false", "missing. A GPU needs tilemm's compiled launcher, and it was not built"),
        (["--editable", source], "cc", "built"),
    ):
        run(bin_folder / "pip", "install", *requirement, cwd=tmp_path, CC=compiler)
        assert f"launcher    {launcher}" in run(bin_folder / "tilemm", "info", cwd=tmp_path)
        assert "right" in run(
            bin_folder / "tilemm", "bench", "--shape", "64x64x64", cwd=tmp_path, CUDA_VISIBLE_DEVICES=""
        )
        run(bin_folder / "pip", "uninstall", "-y", "tilemm", cwd=tmp_path)
