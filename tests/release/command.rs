//! The subcommands, flags and values of the `ringfuse` command.

use std::process::{Command, Output};

/// `ringfuse` with no variables but those that the test sets.
pub fn ringfuse(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ringfuse"));
    command.args(arguments.split_whitespace()).current_dir(env!("CARGO_MANIFEST_DIR")).env_clear();
    command.envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
    command
}

/// The command parses its arguments from left to right, so it reaches a final `--help` only if it
/// accepts all that comes before. No job starts.
fn accepts(arguments: &str) -> bool {
    let Output { status, stdout, .. } = ringfuse(arguments).arg("--help").output().unwrap();
    let version = format!("ringfuse {}\n", env!("CARGO_PKG_VERSION"));
    let stdout = String::from_utf8_lossy(&stdout);
    status.success() && (stdout.contains("Usage: ringfuse") || stdout == version)
}

#[test]
fn every_command_line_of_the_release_is_accepted() {
    let lines = include_str!("command_lines.txt").lines().filter(|line| !line.starts_with('#'));
    let refused: Vec<_> = lines.filter(|line| !accepts(line)).collect();
    assert!(refused.is_empty(), "the command refuses {refused:#?}");
}

/// Without this, the test above could pass whatever the command took.
#[test]
fn unknown_subcommands_flags_and_values_are_refused_before_the_help() {
    for line in ["absent", "run --absent", "bench --op absent", "bench absent", "bench fusion -x"] {
        assert!(!accepts(line), "{line}");
    }
}

#[test]
fn run_starts_a_program_with_its_arguments_and_the_variables_of_a_rank() {
    for options in ["run -np 1 --min-np 1 --no-tags", "run -n 1 --min-ranks 1 --no-tags --"] {
        let script = "echo $0 $RINGFUSE_RANK $RINGFUSE_SIZE $RINGFUSE_MIN_RANKS \
                      ${RINGFUSE_JOB:+job} ${RINGFUSE_LAUNCHER:+launcher} $PYTHONUNBUFFERED";
        let output = ringfuse(options).args(["/bin/sh", "-c", script, "-np"]).output().unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout);
        assert_eq!(stdout, "-np 0 1 1 job launcher 1\n", "{output:?}");
    }
}
