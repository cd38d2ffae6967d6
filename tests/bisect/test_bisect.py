"""`sparsecheck bisect` from the outside, on made-up releases."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sparsecheck.bisect.generated import generated_code
from sparsecheck.bisect.workspace import read_observation
from sparsecheck.files.case_file import SavedCase, format_case
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from support import KERNELS, ROOT, python
from support.cli import run
from support.processes import is_running, wait_until
from support.wheels import build_history

KERNEL = f"{KERNELS / 'versioned.py'}:kernel"
# s is git's skip, r fails one run in 4, a asks to stop, and h hangs until there is a file "go".
COMMAND = """
import os, pathlib, sys, time, compiler
with open("runs", "a") as runs:
    print(compiler.VERSION, file=runs)
kernel = pathlib.Path(os.environ["TILELANG_CACHE_DIR"], "key", "device_kernel.cu")
kernel.parent.mkdir(parents=True, exist_ok=True)
kernel.write_text(f"__global__ void k() {{\\n  {compiler.STATE}();\\n}}")
if compiler.STATE == "h" and not os.path.exists("go"):
    pathlib.Path("pid").write_text(str(os.getpid()))
    time.sleep(600)
print("``` <b>")
is_due = open("runs").read().split().count(compiler.VERSION) % 4 == 0
sys.exit({"b": 1, "s": 125, "a": 200, "r": int(is_due)}.get(compiler.STATE, 0))
"""
RUN = "--run", "python -S command.py"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A release is known by its content, so tests can share the installs.
    monkeypatch.setenv("SPARSECHECK_CACHE", str(tmp_path.parent / "releases"))
    Path("command.py").write_text(COMMAND)


def span(states):
    build_history(Path("wheels"), states)
    ends = "--old", "1.0", "--new", f"1.{len(states) - 1}"
    return "bisect", "--package", "compiler", "--wheelhouse", "wheels", *ends


def answers(output):
    return re.findall(r"^(?:first bad|last good|last bad) release: .*|^fixed in: .*", output, re.M)


def save(finding="", launches=1):
    saved = SavedCase(KernelRef(KERNEL, "nsa"), Recipe(), finding, launches)
    Path("case.json").write_text(format_case(saved))
    return "--case", "case.json"


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ("bbgg", ["fixed in: 1.2", "last bad release: 1.1"]),
        (
            "gxsb",
            [
                "first bad release: one of 1.1, 1.2, 1.3 (1.1, 1.2 skipped)",
                "last good release: 1.0",
            ],
        ),
        ("xgbx", ["first bad release: 1.2", "last good release: 1.1"]),
    ],
)
def test_a_command_is_followed(states, expected):
    outcome = run(*span(states), *RUN)
    assert (answers(outcome.output), outcome.exit_code) == (expected, 1)
    assert ("it does not import: ImportError: libold.so" in outcome.output) == ("x" in states)


def test_a_break_ends_with_markdown_and_changes_no_environment():
    before = dict(os.environ)
    outcome = run(*span("gggggggggbbb"), *RUN)  # 1.10 comes after 1.9
    assert answers(outcome.output) == ["first bad release: 1.9", "last good release: 1.8"]
    assert len(set(Path("runs").read_text().split())) <= 6
    (issue,) = Path("sparsecheck-out/bisect").glob("*/issue.md")
    text = issue.read_text()
    assert outcome.output.strip().endswith(text.strip())
    for part in ("breaks in 1.9", "| Python |", "pip install compiler==1.9", "-  g();\n+  b();"):
        assert part in text
    assert "````text\nexit status 1\n``` <b>\n````" in text
    assert dict(os.environ) == before
    assert python("-c", "import compiler").returncode == 1


def test_equal_ends_suggest_a_sweep_which_lists_every_edge():
    arguments = *span("gbg"), *RUN
    outcome = run(*arguments)
    assert (answers(outcome.output), outcome.exit_code) == ([], 0)
    assert "--sweep" in outcome.output
    assert answers(run(*arguments, "--sweep").output) == [
        *("first bad release: 1.1", "last good release: 1.0"),
        *("fixed in: 1.2", "last bad release: 1.1"),
    ]


def test_an_intermittent_command_is_repeated_to_the_stated_confidence():
    outcome = run(*span("ggrr"), *RUN)
    assert answers(outcome.output)[0] == "first bad release: 1.2"
    stated = re.search(
        r"10 of 40 runs on 1.3.* at least (\d+) runs.* 99\.9\d*% conf", outcome.output
    )
    runs = Path("runs").read_text().split()
    assert runs.count("1.0") == runs.count("1.1") == int(stated[1]) > 24  # 0.75 ** 24 is 0.001


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_bisect_leaves_no_process_and_resumes(signal_number):
    arguments = *span("ghb"), *RUN
    process = subprocess.Popen(
        [sys.executable, "-m", "sparsecheck", *arguments],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(lambda: Path("pid").exists() and Path("pid").read_text())
    process.send_signal(signal_number)
    assert process.wait(timeout=30) == (130 if signal_number == signal.SIGINT else -signal.SIGKILL)
    wait_until(lambda: not is_running(Path("pid").read_text()), seconds=20)

    Path("runs").unlink()
    Path("go").touch()
    assert answers(run(*arguments).output)[0] == "first bad release: 1.2"
    assert Path("runs").read_text().split() == ["1.1"]
    assert "resumed" not in run(*arguments).output  # a finished bisect looks again


def test_a_case_follows_its_own_failure_and_no_other():
    outcome = run(*span("gcob"), *save("wrong out"))
    assert (
        answers(outcome.output)[0] == "first bad release: one of 1.1, 1.2, 1.3 (1.1, 1.2 skipped)"
    )
    assert "fails in another way: crash (KeyError)" in outcome.output
    (folder,) = Path("sparsecheck-out/bisect").iterdir()
    assert {file.name for file in folder.iterdir()} == {"issue.md", "case.json", "reproduce.py"}


def test_a_flaky_case_is_launched_until_good_means_something():
    outcome = run(*span("grr"), *save("flaky", launches=10))
    assert answers(outcome.output)[0] == "first bad release: 1.1"
    assert re.search(r"intermittent.* 99\.9\d*% confidence", outcome.output)


def test_a_search_is_followed_through_the_case_that_it_saves():
    search = "--check", KERNEL, "--like", "nsa", "--budget", "0", "--domain", "group=1"
    outcome = run(*span("ggb"), *search)
    assert answers(outcome.output) == ["first bad release: 1.2", "last good release: 1.1"]
    assert len(list(Path("sparsecheck-out/cases").glob("*.json"))) == 1


@pytest.mark.parametrize(
    ("states", "arguments", "status", "message"),
    [
        ("gb", [], 2, "exactly one of --case, --check and --run"),
        ("gb", [*RUN, "--check", "torch"], 2, "exactly one of"),
        ("gb", [*RUN, "--old", "1.7"], 2, "a release of compiler: 1.0, 1.1"),
        ("gb", [*RUN, "--old", "1.1", "--new", "1.0"], 2, "a release before --new"),
        ("gb", [*RUN, "--wheelhouse", "nowhere"], 2, "a folder that holds wheels of compiler"),
        ("gb", [*RUN, "--confidence", "99"], 2, "--confidence is 99.0"),
        ("gb", [*RUN, "--compile-only"], 2, "needs --case or --check"),
        ("gb", ["--run", "no-such-command"], 2, "the shell cannot run the command"),
        ("gb", ["--check", "tritton"], 2, "did you mean triton"),
        ("ga", RUN, 2, "the command stopped the bisect at 1.1: exit status 200"),
        ("xs", RUN, 3, "No release could be judged"),
        ("bb", RUN, 1, "is bad"),
    ],
)
def test_no_answer_says_why(states, arguments, status, message):
    outcome = run(*span(states), *arguments)
    assert (outcome.exit_code, answers(outcome.output)) == (status, [])
    assert message in outcome.output


def test_replay_drives_git_bisect_past_commits_that_fail_otherwise(tmp_path):
    def git(*arguments):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
        command = ["git", *identity, *arguments]
        return subprocess.check_output(command, text=True, env=environment)

    git("init", "--quiet")
    for number, source in enumerate(["'g'", "'c'", "1 / 0", "'g'", "'b'"]):
        Path("compiler.py").write_text(f"STATE = {source}  {'#' * number}")
        git("add", "compiler.py")
        git("commit", "--no-gpg-sign", "--message", f"commit {number}")
    git("bisect", "start", "HEAD", "HEAD~4")
    replay = sys.executable, "-m", "sparsecheck", "replay", save("wrong out")[1], "--git-bisect"
    assert "skipped: importing" in git("bisect", "run", *replay)
    assert git("log", "-1", "--format=%s", "refs/bisect/bad") == "commit 4\n"
    assert run("replay", "nothing.json", "--git-bisect").exit_code == 128


@pytest.mark.parametrize(
    ("states", "status"), [("g", 0), ("gg", 0), ("bb", 0), ("gx", 3), ("gb", 1)]
)
def test_the_watch_reports_only_what_is_new(tmp_path, states, status):
    build_history(Path("wheels"), states)
    command = f"cd {tmp_path} && {RUN[1]}"
    arguments = "--package", "compiler", "--wheelhouse", tmp_path / "wheels", "--old", "1.0"
    watch = subprocess.run(
        [ROOT / "ci" / "watch-release", *arguments, "--run", command],
        env=os.environ | {"PYTHON": sys.executable, "OUT": str(tmp_path)},
        check=False,
    )
    assert (watch.returncode, Path("regression.md").exists()) == (status, status == 1)
    if status == 1:
        assert (
            Path("regression.md").read_text().startswith("## compiler: The command breaks in 1.1")
        )


def test_ptx_is_compared_without_its_debug_lines(tmp_path):
    (tmp_path / "k.ptx").write_text(".entry k(\n\t.loc 1 5 0\n\tret;\n.section .debug_info\n.b8 1")
    assert generated_code(tmp_path) == ".entry k(\n\tret;"


def test_a_released_record_of_an_interrupted_bisect_opens():
    seen = read_observation(ROOT / "tests" / "samples" / "bisect-record-v1.json")
    assert (seen.symptom, seen.rate, seen.found[0].causes) == ("flaky", (50, 100), ("a cause",))


@pytest.mark.parametrize(
    ("old", "new"),
    [('"version": 1', '"version": 2'), ('"failures": 50', '"failures": "half"'), ("}]}", "")],
)
def test_a_record_that_cannot_be_trusted_is_seen_again(tmp_path, old, new):
    text = (ROOT / "tests" / "samples" / "bisect-record-v1.json").read_text()
    (tmp_path / "seen.json").write_text(text.replace(old, new))
    assert read_observation(tmp_path / "seen.json") is None
