//! `ringfuse run` with a script in place of ssh, which starts the agents on this host.
//! `tests/python/clusters` has the tests with OpenSSH.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use support::{DEADLINE, assert_mentions};
use tempfile::TempDir;

use super::program::{Running, finish, last_word_as_pid, ringfuse};

/// `ringfuse run` in `folder`, where each login first runs the script `login`. The hosts' names have
/// a user, so that nothing looks them up.
fn run(folder: &TempDir, hosts: usize, login: &str) -> Command {
    std::fs::write(folder.path().join("ssh"), format!("{login}\nexec sh -c \"$2\"")).unwrap();
    let hosts: Vec<_> = (0..hosts).map(|host| format!("me@host-{host}")).collect();
    let mut command = ringfuse(&["run", "--remote-shell", "sh ssh", "-H", &hosts.join(",")]);
    command.args(["--network-interface", "lo"]).current_dir(folder);
    command
}

#[test]
fn a_dropped_login_is_tried_again_and_a_refused_one_is_not() {
    let dropped = "kex_exchange_identification: read: Connection reset by peer";
    let refused =
        "me@jump: Permission denied (publickey).\nConnection closed by UNKNOWN port 65535";
    for (message, code) in [(dropped, 0), (refused, 255)] {
        let folder = tempfile::tempdir().unwrap();
        let login = format!("mkdir $1 2>/dev/null && echo '{message}' >&2 && exit 255");
        let outcome = finish(run(&folder, 12, &login).arg("true"));
        assert_eq!(outcome.code, Some(code), "{outcome:?}");
    }
}

#[test]
fn a_host_that_drops_every_login_is_given_up() {
    let folder = tempfile::tempdir().unwrap();
    let login = "echo 'Connection closed by 127.0.0.1 port 22' >&2; exit 255";
    let outcome = finish(run(&folder, 1, login).arg("true"));
    assert_eq!(outcome.code, Some(255));
    assert_mentions(outcome.stderr, &["cannot use the host me@host-0", "MaxStartups"]);
}

#[test]
fn each_rank_gets_its_share_of_the_cores_unless_the_user_has_chosen() {
    let folder = tempfile::tempdir().unwrap();
    let threads = |command: &mut Command| -> Vec<usize> {
        let outcome = finish(command.args(["--no-tags", "sh", "-c", "echo $OMP_NUM_THREADS"]));
        outcome.assert_success().stdout.lines().map(|line| line.parse().unwrap()).collect()
    };
    let local =
        |ranks, chosen| threads(ringfuse(&["run", "-n", ranks]).env("OMP_NUM_THREADS", chosen));
    let cores = local("1", "")[0];
    assert!((1..=std::thread::available_parallelism().unwrap().get()).contains(&cores));
    assert_eq!(local("3", ""), [(cores / 3).max(1); 3]);
    assert_eq!(local("2", "77"), [77; 2]);
    assert_eq!(threads(run(&folder, 2, "").env_remove("OMP_NUM_THREADS")), [cores; 2]);
    let login = "export OMP_NUM_THREADS=77";
    assert_eq!(threads(run(&folder, 1, login).env_remove("OMP_NUM_THREADS")), [77]);
}

fn wait_until_stopped(process: Pid) {
    let deadline = Instant::now() + DEADLINE;
    let status = || std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    while !status().contains("T (stopped)") {
        assert!(Instant::now() < deadline, "{process} does not stop");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The signals go to the launcher's process group, as those of a terminal and a shell do. The agents
/// are in other groups.
#[test]
fn ctrl_z_suspends_the_processes_of_every_host_for_longer_than_any_timeout() {
    const TIMEOUT: Duration = Duration::from_secs(3);
    let folder = tempfile::tempdir().unwrap();
    let script = "trap 'echo saving' TERM; trap 'exit 0' USR1; sleep 1000 & echo ready $!; \
                  while :; do wait; done";
    let timeout = format!("{}s", TIMEOUT.as_secs());
    let mut command = run(&folder, 2, "");
    command.args(["--grace", &timeout, "sh", "-c", script]).env("RINGFUSE_PEER_TIMEOUT", &timeout);
    let mut job = Running::start(command.process_group(0));
    let group = Pid::from_raw(job.pid() as i32).unwrap();
    let children = [(); 2].map(|()| last_word_as_pid(&job.expect("ready")));
    job.signal(Signal::TERM);
    job.expect("saving");

    kill_process_group(group, Signal::TSTP).unwrap();
    children.into_iter().for_each(wait_until_stopped);
    std::thread::sleep(TIMEOUT + Duration::from_millis(500));
    kill_process_group(group, Signal::CONT).unwrap();

    job.signal(Signal::USR1);
    assert_eq!(job.finish(), Some(0), "{}", job.output());
}
