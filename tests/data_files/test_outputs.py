"""Output files: no input is overwritten, and an existing file keeps its mode."""

import io
import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import likewise as lw
from likewise.data.outputs import open_output

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses links, pipes and file modes")


@pytest.fixture
def data_path(run_command, grouped):
    grouped.to_csv(path := Path("data.png"), index=False)
    return path


@pytest.mark.parametrize(
    "arguments",
    [
        ["fit", "data.png", "y ~ x", "--save"],
        ["fit", "data.png", "y ~ x", "--report"],
        ["fit", "data.png", "y ~ x", "--plot"],
        ["fit", "other.csv", "y ~ x", "--totals", "data.png", "--save"],
        ["fit", "other.csv", "y ~ neighbours(g)", "--graph", "data.png", "--save"],
        ["fit", ".", "y ~ x", "--save"],
        ["compare", "data.png", "y ~ x", "y ~ 1", "--report"],
        ["compare", "data.png", "y ~ x", "y ~ 1", "--plot"],
        ["classify", "data.png", "other.csv", "--save"],
        ["classify", "other.csv", "data.png", "--plot"],
        ["spots", "data.png", "--output"],
        ["spots", "data.png", "--plot"],
    ],
)
def test_an_input_is_refused_as_output_under_any_name(run_command, data_path, arguments):
    content = data_path.read_bytes()
    Path("symbolic.png").symlink_to(data_path)
    Path("hard.png").hardlink_to(data_path)
    Path("directory").mkdir()
    for output in (data_path.resolve(), "directory/../data.png", "symbolic.png", "hard.png"):
        result = run_command(*arguments, output, status=2)
        assert f"{arguments[-1]} {output} is the same file as the input" in result.err
        assert (result.out, data_path.read_bytes()) == ("", content)


def test_redirected_streams_count_as_files(run_command, data_path, monkeypatch):
    with data_path.open() as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", stream)
        result = run_command("fit", "-", "y ~ x", "--save", data_path, status=2)
    assert "same file as standard input" in result.err
    with data_path.open("a") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        result = run_command("predict", "absent.lw", data_path, status=2)
    assert "Standard output is the same file" in result.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--save", "out", "--report", "x/../out"], "same file as --save out"),
        (["--report", "absent/out.html"], "absent does not exist"),
        (["--save", "."], "is a directory"),
    ],
)
def test_outputs_are_checked_before_the_data_are_read(run_command, options, message):
    assert message in run_command("fit", "absent.csv", "y ~ x", *options, status=2).err
    assert not os.listdir()


@pytest.mark.parametrize("option", ["--save", "--report", "--plot"])
def test_an_existing_file_keeps_its_mode_and_link(run_command, data_path, option):
    (target := Path("target")).touch(0o600)
    (link := Path("link.svg")).symlink_to(target)
    result = run_command("fit", data_path, "y ~ 1", option, link)
    assert link.is_symlink()
    assert target.stat().st_size > 0
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    assert ("holds rows of the data" in result.err) == (option == "--save")


def test_a_failed_write_leaves_the_file_and_never_exposes_its_content(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    path.chmod(0o600)

    def write_and_interrupt():
        with open_output(path) as file:
            file.write(b"new")
            assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


def test_a_pipe_is_written_to(tmp_path, grouped):
    os.mkfifo(pipe := tmp_path / "pipe")
    fit = lw.fit("y ~ x", grouped)
    with io.FileIO(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        fit.save(pipe)
        (tmp_path / "copy").write_bytes(reader.read())
    assert pipe.is_fifo()
    assert lw.load(tmp_path / "copy").loglik == fit.loglik


def test_output_is_utf8_under_any_locale():
    command = [sys.executable, "-c", "from likewise.cli.app import main; main()"]
    result = subprocess.run(
        [*command, "fit", "-", "y ~ g", "--json"],
        input="g,y\nA,1\nŁódź,2\nA,1.5\nŁódź,2.7\nłódź,3\nłódź,4\n".encode(),
        env=os.environ | {"PYTHONIOENCODING": "cp1252", "LC_ALL": "C", "PYTHONUTF8": "0"},
        capture_output=True,
        check=True,
    )
    assert "g[T.Łódź]" in json.loads(result.stdout.decode())["params"]
    assert "Łódź" in result.stderr.decode()
