//! The parts of `ringfuse run` that start no process. `tests/python/clusters` tests the rest.

use clap::{Args, FromArgMatches};

use super::addresses::HostNetwork;
use super::arguments::{Arguments, add_second_dashes};
use super::restart::{RestartAction, RestartPolicy};
use super::{host_list, plan};
use crate::telemetry::LauncherReport;

fn parse(line: &str) -> Arguments {
    let command = Arguments::augment_args(clap::Command::new("run").no_binary_name(true));
    let mut words: Vec<_> = line.split(' ').map(Into::into).collect();
    add_second_dashes(&command, &mut words);
    Arguments::from_arg_matches(&command.try_get_matches_from(words).unwrap()).unwrap()
}

fn show(hosts: &[host_list::ListedHost]) -> String {
    let each = hosts.iter().map(|host| match host.slots {
        Some(slots) => format!("{}*{slots}", host.name),
        None => host.name.clone(),
    });
    each.collect::<Vec<_>>().join(" ")
}

#[test]
fn hosts_are_read_in_the_forms_of_every_launcher() {
    let cases = [
        ("a:4,b:2", "a*4 b*2"),
        (" a:4 , b:2, ", "a*4 b*2"),
        ("a:4 b:2;c", "a*4 b*2 c"),
        ("# the hosts\r\n\r\na slots=4  # fast\r\n\tb   SLOTS = 2\r\n", "a*4 b*2"),
        ("a slots=2 max_slots=8\nb max-slots=3\nc 5", "a*2 b*3 c*5"),
        ("a\nb\na\nA", "a*3 b"),
        ("me@a:1\nb:2 user=you", "me@a*1 you@b*2"),
        (
            "fd00::1 slots=2\n[fd00::2]:3\n[fd00::3]\n10.0.0.1:0",
            "fd00::1*2 fd00::2*3 fd00::3 10.0.0.1*0",
        ),
        ("\n", ""),
        ("# the hosts\ra:4 # fast\rb:2\r", "a*4 b*2"),
        ("a max_slots=8 slots=2", "a*2"),
    ];
    for (text, expected) in cases {
        assert_eq!(show(&host_list::parse_file(text).unwrap()), expected, "{text:?}");
    }
}

#[test]
fn a_bad_list_of_hosts_is_explained() {
    let cases = [
        ("a:four", "\"four\" is not a number of slots"),
        ("a:2222", "from 0 to 1024"),
        ("a:22:4", "--ssh-port"),
        ("a:1000,a:1000", "more than 1024 slots"),
        ("hostname slots\na 4", "line 1: cannot read \"slots\""),
        ("a\nb slot=4", "line 2: cannot read \"slot=4\""),
        ("node[1-4]", "scontrol show hostnames"),
        ("-oProxyCommand", "not a host's name"),
        ("a user=-x", "not a host's name"),
        (":4", "not a host's name"),
        ("node-a,2", "line 1: \"2\" is not a host's name. A comma"),
        ("host;slots\rnode-a;2.0\r", "line 2: \"2.0\" is not a host's name"),
        ("a\nb:4 slots=2", "line 2: \"b\" is given both 4 and 2 slots"),
    ];
    for (text, expected) in cases {
        let error = host_list::parse_file(text).unwrap_err();
        assert!(error.contains(expected), "{text:?}: {error}");
    }
}

#[test]
fn ranks_fill_the_slots_in_order_or_are_spread_if_there_are_no_numbers() {
    let cases = [
        ("-n 3", "localhost*3 3..=3"),
        ("-H a:4,b:4", "a*4 b*4 8..=8"),
        ("-n 5 -H a:4,b:4,c:4", "a*4 b*1 5..=5"),
        ("-n 5 -H a,b", "a*3 b*2 5..=5"),
        ("-n 1 -H a,b", "a*1 1..=1"),
        ("-H a,b:1 --slots-per-host 2", "a*2 b*1 3..=3"),
        ("-n 2 --min-np 1 --max-np 6 -H a:4,b:4", "a*4 b*4 2..=6"),
        ("-n 2 --host-discovery-script x", " 2..=1024"),
        ("-n 9 -H a:4,b:4", "the hosts have 8 slots, and the job needs 9"),
        ("-H a:0", "the hosts have 0 slots, and the job needs 1"),
        ("-H ,", "--hosts lists no host"),
        ("-n 1025", "a job can have at most 1024 ranks on one host"),
        ("-n 129 --min-np 1", "an elastic job can have at most 128 ranks on one host"),
        ("-n 3 --min-np 1 --max-np 2", "--max-ranks 2 is less than the 3 ranks"),
        ("-n 1 --min-np 1 --cooldown 9 1", "--cooldown takes the shorter time first"),
    ];
    for (line, expected) in cases {
        let placed = plan::place(&parse(&format!("{line} program")));
        let placed = placed.map(|(hosts, ranks)| format!("{} {ranks:?}", show(&hosts)));
        assert_eq!(placed.unwrap_or_else(|why| why.to_string()), expected, "{line}");
    }
}

#[test]
fn single_dash_flags_are_understood_only_before_the_program() {
    let flags = [
        "-hostfile h -np 2",
        "-np=2 -prefix-timestamp -hostfile=h",
        "--cooldown 1 2 --timeline-file t -p22 -i key --gloo -np 1 -np 2 -hostfile h --",
    ];
    for flags in flags {
        let arguments = parse(&format!("{flags} python -np 3 -hostfile x"));
        assert_eq!((arguments.ranks, arguments.hostfile), (Some(2), Some("h".into())), "{flags}");
        assert_eq!(arguments.program, ["python", "-np", "3", "-hostfile", "x"]);
    }
    assert_eq!(parse("-H a python -np 3").program, ["python", "-np", "3"]);
}

#[test]
fn the_address_that_all_hosts_can_reach_comes_first() {
    let host = |list: &str| {
        let addresses = list.split(' ').map(|ip| (ip.parse().unwrap(), 24)).collect();
        HostNetwork { addresses, ..HostNetwork::default() }
    };
    let own = host("172.17.0.1 192.168.5.1 10.0.0.1");
    let others = [&host("172.17.0.1 10.0.0.2"), &host("172.17.0.1 10.0.0.3 192.168.5.3")];
    let ranked: Vec<_> = own.ranked_addresses(&others).iter().map(ToString::to_string).collect();
    assert_eq!(ranked, ["10.0.0.1", "192.168.5.1", "172.17.0.1"]);
}

#[test]
fn a_founder_starts_again_alone_once_a_rank_has_said_that_the_program_is_elastic() {
    let policy = || RestartPolicy::new(Some(1), false);
    assert!(matches!(policy().on_exit(1, true), RestartAction::FailAttempt));
    let mut elastic = policy();
    elastic.record(0, &LauncherReport::Elastic);
    assert!(matches!(elastic.on_exit(1, true), RestartAction::Restart));
}

#[test]
fn an_elastic_job_that_loses_all_ranks_at_once_starts_again_only_within_a_limit() {
    let cases = [(Some(0), false), (Some(1), true), (Some(9), true), (None, false)];
    for (max_restarts, starts_again) in cases {
        let mut policy = RestartPolicy::new(max_restarts, true);
        policy.record(0, &LauncherReport::Members(0, vec![0, 1, 2]));
        policy.record(0, &LauncherReport::Started(0));
        (0..3).for_each(|rank| _ = policy.on_exit(rank, true));
        assert_eq!(policy.for_next_attempt().is_some(), starts_again, "{max_restarts:?}");
    }
}
