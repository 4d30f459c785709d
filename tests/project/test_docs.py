"""The examples in the docs, the example scripts and the notebook, on the demo's own run."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import typer
from nbclient import NotebookClient
from support import ROOT

import jaxattn
from jaxattn.cli import app

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*/*.md"))]
BLOCK = re.compile(r"(<!-- needs: .*? -->\n)?```(sh|python)\n(.*?)```", re.S)
# What the reference pages take for granted.
PRELUDE = "import jax, jaxattn\nrun = jaxattn.open_run('checkpoints/binding')\n"
# The other presets train at their full length in `jaxattn reproduce`.
OTHER_PRESET = re.compile(
    r"^jaxattn run (number|pairs|addition|most.csv|index(?! train))\b",
    re.M,
)
# These compute little, so XLA's optimisations would cost more than they save.
MOSTLY_COMPILE = ("interventions.md", "data.md", "extending.md")
AS_FOR_A_USER = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}


def execute(folder, *command, compiler=AS_FOR_A_USER):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path} | compiler
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    (folder / "scripts").symlink_to(ROOT / "scripts")
    (folder / "printed").write_text(execute(folder, "jaxattn", "run", "binding"))
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_have_their_options(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        titles = re.findall(r"^#+ (.*)", linked.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in titles]
    for line in re.findall(r"^jaxattn .*", "".join(b[2] for b in BLOCK.findall(text)), re.M):
        _, name, *arguments = shlex.split(line.partition(" > ")[0], comments=True)
        assert typer.main.get_command(app).commands[name].make_context(name, arguments)


def test_the_readme_leads_to_every_page_and_each_study_opens_with_its_answer():
    readme = (ROOT / "README.md").read_text()
    for page in ROOT.glob("docs/*/*.md"):
        assert f"({page.relative_to(ROOT)})" in readme, page
        if page.parent.name == "studies" and page.name != "claims.md":
            question, answer, figure, *_ = page.read_text().split("\n\n")
            assert question.endswith("?") and answer.startswith("**") and figure.startswith("![")


def test_the_manual_stays_short():
    generated = ("settings.md", "claims.md")
    pages = [page for page in ROOT.glob("docs/*/*.md") if page.name not in generated]
    assert sum(len(page.read_text().split()) for page in pages) <= 24_000


@pytest.mark.slow
@pytest.mark.essential
def test_the_demo_goes_from_chance_through_the_shortcut_to_the_rule(demo):
    folder, printed = demo / "checkpoints" / "binding", (demo / "printed").read_text()
    assert "the constant on line 1" in " ".join(printed.split())
    assert f"Report: {folder / 'report.html'}" in printed and printed.count("\n") <= 25
    assert (folder / "overview.png").read_bytes().startswith(b"\x89PNG")
    assert (folder / "report.html").stat().st_size < 15e6 and "Member 2 (base 100)".lower() in (
        folder / "report.html"
    ).read_text().lower()
    member = json.loads(execute(demo, "jaxattn", "phases", folder, "--json"))[2]
    names = [phase["name"] for phase in member["phases"] if phase["name"] != "transition"]
    assert (names, member["outcome"]) == (["chance", "heuristic", "systematic"], "systematic")
    assert member["heuristic_end"] < member["transition_step"]
    assert member["learnt"]["depth"]["1"] <= 3000 and member["pure_heads"]
    assert jaxattn.open_run(folder).metrics.accuracy_by_depth.sel(member=2, step=3000).min() >= 0.97


def examples(page, language):
    """But for those that need Slurm, an installation or a download, which other checks cover."""
    blocks = BLOCK.findall(page.read_text())
    return "\n".join(code for needs, kind, code in blocks if kind == language and not needs)


WITH_EXAMPLES = [page for page in PAGES if examples(page, "sh") or examples(page, "python")]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, demo):
    commands, shortened = OTHER_PRESET.subn(
        r"\g<0> train.steps=20 evaluate.examples=256 --no-report", examples(page, "sh")
    )
    compiler = {} if page.name in MOSTLY_COMPILE else AS_FOR_A_USER
    execute(demo, "bash", "-e", "-c", commands, compiler={} if shortened else compiler)
    if code := examples(page, "python"):
        execute(demo, "python", "-W", "error::UserWarning", "-c", PRELUDE + code, compiler=compiler)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("train_one", "at step 1000 the model says"),
        ("sweep", "median"),
        ("replay", "change in symbolic score"),
    ],
)
def test_an_example_script_runs(script, printed, demo):
    assert printed in execute(demo, "python", f"scripts/examples/{script}.py")


@pytest.mark.slow
def test_the_notebook_runs_and_draws(demo, monkeypatch):
    for name, value in AS_FOR_A_USER.items():
        monkeypatch.setenv(name, value)
    notebook = nbformat.read(ROOT / "scripts" / "examples" / "replay.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": demo}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 4
