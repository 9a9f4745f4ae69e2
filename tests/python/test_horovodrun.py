"""horovodrun's flags under `ringfuse run`, and ringfuse under horovodrun itself."""

import re
import subprocess
from pathlib import Path

import pytest
from launching import RINGFUSE, finish, start

CONFIG = """\ufeffcontroller: gloo
params:
  fusion_threshold_mb: 32   # a comment
  cycle_time_ms: 10.5
  hierarchical_allreduce: false
autotune: {enabled: true}
timeline:
  filename: "my trace.json"
stall_check:
  enabled: false
  warning_time_seconds: 120
logging:
  level: info
  hide_timestamp: true
library_options:
""".replace("\n", "\r\n")


def run(*arguments, status=0, **variables):
    return finish(start([*RINGFUSE, "run", *arguments], **variables), status)


def variables_under(*flags, **variables):
    output = run("-np", 1, "--no-tags", *flags, "env", **variables)
    return dict(re.findall(r"(?m)^(\w+)=(.*)$", output)), re.findall("(?m)^ringfuse: (.*)", output)


def test_every_flag_in_horovods_source_is_known_and_in_the_help(oldest):
    source = next(Path(oldest[0]).parents[1].glob("lib/*/site-packages/horovod/runner/launch.py"))
    calls = re.findall(r"add_argument\(((?:'-[\w-]+',\s*)+)", source.read_text())
    flags = [flag for call in calls for flag in re.findall(r"'(.*?)'", call)]
    assert len(flags) > 70
    assert set(flags) <= set(re.findall(r"-[\w-]+", run("--help")))

    def is_unknown(flag):
        # Nothing starts, because the command line ends before the program.
        result = subprocess.run([*RINGFUSE, "run", flag], capture_output=True, text=True)
        return "unexpected argument" in result.stderr or "invalid value" in result.stderr

    assert list(filter(is_unknown, [*flags, "--absent"])) == ["--absent"]


def test_flags_set_the_settings_of_the_same_meaning():
    flags = (
        "--fusion-threshold-mb 64 --timeline-filename t.json --stall-check-warning-time-seconds 9 "
        "--stall-check-shutdown-time-seconds 0 --log-level INFO --tcp --start-timeout 300 "
        "--network-interface ib0 --network-interfaces eth0,eth1 --gloo --cycle-time-ms 3.5"
    )
    variables, notes = variables_under(*flags.split(), RINGFUSE_FUSION_THRESHOLD="1")
    expected = {
        "RINGFUSE_FUSION_THRESHOLD": "64MiB",
        "RINGFUSE_TIMELINE": "t.json",
        "RINGFUSE_STALL_WARNING": "9s",
        "RINGFUSE_STALL_TIMEOUT": "never",
        "RINGFUSE_START_TIMEOUT": "5m",
        "RINGFUSE_INTERFACE": "ib0,eth0,eth1",
        "NCCL_SOCKET_IFNAME": "ib0,eth0,eth1",
        "NCCL_IB_DISABLE": "1",
        "HOROVOD_LOG_LEVEL": "INFO",
    }
    assert {name: variables[name] for name in expected} == expected
    assert [note.split(" is not needed: ")[0] for note in notes] == ["--gloo", "--cycle-time-ms"]


def test_the_configuration_file_is_read_and_the_command_line_overrides_it(tmp_path):
    path = tmp_path / "horovod.yaml"
    path.write_bytes(CONFIG.encode())
    names = ["RINGFUSE_FUSION_THRESHOLD", "RINGFUSE_TIMELINE", "RINGFUSE_STALL_WARNING"]
    variables, notes = variables_under("--config-file", path)
    assert [variables[name] for name in names] == ["32MiB", "my trace.json", "never"]
    keys = ["logging.hide_timestamp", "controller", "params.cycle_time_ms", "autotune.enabled"]
    assert [note.split()[0] for note in notes] == keys
    variables, _ = variables_under(
        "--fusion-threshold-mb=0", "--config-file", path, "--stall-check"
    )
    assert [variables[name] for name in names] == ["0MiB", "my trace.json", "120s"]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("params: [1", "is not YAML"),
        ("fusion", "must have sections such as `params:`"),
        ("params: {fusion_threshold_mb: -1}", '"-1": expected a whole number of megabytes'),
        ("timeline: {filename: [a]}", "must be a single value"),
        (None, "cannot read"),
    ],
)
def test_a_bad_configuration_file_is_explained(tmp_path, text, phrase):
    path = tmp_path / "horovod.yaml"
    if text is not None:
        path.write_text(text)
    output = run("-np", 1, "--config-file", path, "true", status=1)
    assert phrase in output and str(path) in output


def test_a_flag_that_needs_mpirun_is_refused_with_the_alternative():
    output = run("-np", 1, "--mpi-args=--map-by socket", "echo", "started", status=1)
    assert "with mpirun itself" in output and "started" not in output


def test_output_flags(tmp_path):
    flags = ["-np", 11, "-prefix-timestamp", "--output-filename", tmp_path, "--verbose"]
    output = run(*flags, "printenv", "HOROVOD_RANK")
    assert re.search(r"(?m)^20\d\d-\S+Z \[ 3\] 3$", output) and "rank 10 starts on" in output
    assert re.fullmatch(r"\S+Z 3\n", (tmp_path / "rank.03/stdout").read_text())
    assert "vector instructions" in run("-cb")


def test_under_horovodrun_itself_the_ranks_are_one_job(oldest):
    python, variables = oldest
    # This build of Horovod lacks Gloo's library, which only Horovod's own ranks would use.
    main = "import horovod.runner.launch as it; it.gloo_built = lambda **_: 1; "
    main += "it.run_commandline()"
    horovodrun = [python, "-c", main, "--gloo", "-np", 2, "--disable-cache"]
    # horovodrun listens on all interfaces, so it gets a network of its own.
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("a network namespace needs root and iproute2")
    command = [*isolated, *horovodrun, python, "-m", "ringfuse", "doctor"]
    assert "Job: 2 ranks on 1 host" in finish(start(command, **variables))
