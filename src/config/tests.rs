//! How settings are parsed, and which source takes precedence.

use std::time::Duration;

use super::{Config, Settings, Transport};
use crate::error::{ErrorKind, Result};

fn resolve(config: &Config, variables: &[(&str, &str)]) -> Result<(Settings, Vec<String>)> {
    Settings::resolve(config, &variables.iter().copied().collect())
}

fn with(name: &str, value: &str) -> Settings {
    resolve(&Config::new(), &[(name, value)]).unwrap().0
}

#[test]
fn sizes_are_read_as_people_write_them() {
    let cases = [
        ("64MiB", 64 << 20),
        ("64 mib", 64 << 20),
        ("64 mb", 64_000_000),
        (" 67108864 ", 64 << 20),
        ("1.5KiB", 1536),
        ("0", 0),
        ("Off", 0),
        ("", 16 << 20),
    ];
    for (text, bytes) in cases {
        assert_eq!(with("RINGFUSE_FUSION_THRESHOLD", text).fusion_threshold, bytes, "{text}");
    }
}

#[test]
fn times_are_read_as_people_write_them() {
    let cases = [
        ("500ms", 500),
        ("2s", 2000),
        ("2S", 2000),
        ("1.5s", 1500),
        ("10 min", 600_000),
        ("10M", 600_000),
        ("1h 30 Minutes", 5_400_000),
    ];
    for (text, millis) in cases {
        assert_eq!(
            with("RINGFUSE_STALL_TIMEOUT", text).stall_timeout,
            Duration::from_millis(millis),
            "{text}"
        );
    }
    assert_eq!(with("RINGFUSE_STALL_TIMEOUT", "Never").stall_timeout, Duration::MAX);
}

#[test]
fn words_are_read_in_any_case() {
    assert_eq!(with("RINGFUSE_TRANSPORT", " TCP\r").transport, Transport::Tcp);
}

#[test]
fn a_bad_value_is_an_error_that_names_the_variable_and_the_fix() {
    let cases = [
        ("RINGFUSE_TRANSPORT", "udp", "auto, shm, tcp or mpi"),
        ("RINGFUSE_FUSION_THRESHOLD", "-1", "64MiB"),
        ("RINGFUSE_FUSION_THRESHOLD", "1,5MB", "64MiB"),
        ("RINGFUSE_PEER_TIMEOUT", "30", "with its unit"),
        ("RINGFUSE_STALL_TIMEOUT", "0", "never"),
        ("RINGFUSE_RANK", "first", "whole number"),
    ];
    for (name, value, hint) in cases {
        let error = resolve(&Config::new(), &[(name, value)]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(name) && error.to_string().contains(hint), "{error}");
    }
}

#[test]
fn code_wins_over_the_environment() {
    let (settings, warnings) =
        resolve(&Config::new().fusion_threshold(7), &[("RINGFUSE_FUSION_THRESHOLD", "9")]).unwrap();
    assert_eq!((settings.fusion_threshold, warnings.len()), (7, 0));
}

#[test]
fn unknown_variables_get_a_warning() {
    let variables = [("RINGFUSE_FUSION", "1"), ("ringfuse_transport", "tcp"), ("PATH", "/bin")];
    let (_, warnings) = resolve(&Config::new(), &variables).unwrap();
    let names: Vec<_> = warnings.iter().map(|warning| warning.split(' ').next().unwrap()).collect();
    assert_eq!(names, ["RINGFUSE_FUSION", "ringfuse_transport"]);
}

#[test]
fn a_short_secret_is_refused_and_not_shown() {
    let variable = resolve(&Config::new(), &[("RINGFUSE_SECRET", "hunter2hunter2!")]);
    for error in [variable, resolve(&Config::new().secret(""), &[])].map(Result::unwrap_err) {
        let text = error.to_string();
        assert!(text.contains("fewer than 16 characters") && !text.contains("hunter2"), "{text}");
    }
}

#[test]
fn the_secret_is_never_shown() {
    let config = Config::new().secret("hunter2, and some more");
    assert!(!format!("{config:?} {:?}", resolve(&config, &[])).contains("hunter2"));
}

#[test]
fn the_manual_has_a_row_for_each_variable_with_its_true_default() {
    let (defaults, warnings) = resolve(&Config::new(), &[("RINGFUSE_X", "1")]).unwrap();
    let mut known: Vec<_> =
        warnings[0].split_once("The settings are ").unwrap().1.split(", ").collect();
    let mut listed = Vec::new();
    let manual = include_str!("../../docs/configuration.md");
    for row in manual.lines().filter(|line| line.starts_with("| `RINGFUSE_")) {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        let variables = cells[1].split(", ").map(|variable| variable.trim_matches('`'));
        for variable in variables {
            listed.push(variable);
            // A default that is not a value, such as "unset", has no backticks.
            if cells[2].starts_with('`') {
                let settings = with(variable, cells[2].trim_matches('`'));
                assert_eq!(format!("{settings:?}"), format!("{defaults:?}"), "{variable}");
            }
        }
    }
    known.sort_unstable();
    listed.sort_unstable();
    assert_eq!(listed, known);
}
