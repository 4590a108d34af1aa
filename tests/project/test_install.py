"""featcache as users get it: in an empty environment, away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.full
ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    # Either kind of variable could lead back to the checkout.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own, so that building leaves the checkout alone."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Install"]):
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def python(request, repository, tmp_path_factory):
    """The interpreter of a new environment that holds featcache and what it requires, without extras."""
    folder = tmp_path_factory.mktemp(request.param)
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    python = folder / "env" / "bin" / "python"
    source = f"git+{repository.as_uri()}"
    if request.param == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
        [source] = folder.glob("featcache-*.whl")
    run(python, "-m", "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", source, cwd=folder)
    yield python
    shutil.rmtree(folder)


def test_an_install_holds_every_source_file(python, repository, tmp_path):
    def files(folder):
        found = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
        return {path.relative_to(folder) for path in found}

    site = Path(
        run(python, "-c", "import featcache; print(featcache.__path__[0])", cwd=tmp_path).strip()
    ).parent
    assert site.is_relative_to(python.parent.parent)
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    assert {"featcache" / path for path in files(site / "featcache")} == {
        Path(*package.split("."), path)
        for package, folder in folders.items()
        for path in files(repository / folder)
    }


def test_an_install_runs_the_first_example_of_the_readme(python, tmp_path):
    example = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"), re.M | re.S)
    assert example, "README.md has no Python example"
    (tmp_path / "example.py").write_text(example[1], "utf-8")
    run(python, "example.py", cwd=tmp_path)


NEEDS = {
    "torch": "import featcache.torch",
    "ray": "import featcache.ray",
    "cloud": "fc.open('s3://bucket/cache', storage_options={'endpoint': 'http://127.0.0.1:1'})",
    "polars": "fc.Cache('c', key='id', columns={'id': int}).build({'id': [1]}, list).snapshot.to_polars()",
}


@pytest.mark.parametrize("extra", NEEDS)
def test_a_missing_extra_names_its_install_command(python, extra, tmp_path):
    code = f"import featcache as fc\ntry: {NEEDS[extra]}\nexcept ImportError as error: print(error)"
    assert f"pip install 'featcache[{extra}]'" in run(python, "-c", code, cwd=tmp_path)


def test_an_install_has_the_command(python, tmp_path):
    assert (
        run(python.with_name("featcache"), "sql", "SELECT 6 * 7", "--format", "csv", cwd=tmp_path).split()[-1]
        == "42"
    )
