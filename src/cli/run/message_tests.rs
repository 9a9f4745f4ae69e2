//! What ranks and agents tell the launcher, with damage.

use std::net::Ipv4Addr;
use std::time::Duration;

use fastrand::Rng;
use proto::{Usage, frame};

use super::addresses::HostNetwork;
use super::messages::{self, Command, Event, Setup};
use super::summary::Summary;
use crate::telemetry::LauncherReport;

fn events() -> Vec<Event> {
    let time = Duration::from_secs(1);
    let usage = |late| Usage { period: time, waited_for: vec![(late, time)], ..Usage::default() };
    let report = LauncherReport::Summary("a".into(), vec![(0, usage(1)), (1, usage(1))]);
    let addresses = vec![(Ipv4Addr::LOCALHOST.into(), 8)];
    let network = HostNetwork { addresses, ports: vec![1], ..HostNetwork::default() };
    vec![Event::Ready(network), Event::Report { rank: 0, report }]
}

#[test]
fn damaged_frames_are_errors_or_messages() {
    for seed in damage::seeds(2000) {
        let mut stream = frame::encode(&events()[seed as usize % 2]).unwrap();
        damage::bytes(&mut stream, &mut Rng::with_seed(seed));
        let _ = messages::read::<Event>(&mut &stream[..]);
        let _ = messages::read::<Command>(&mut &stream[..]);
        let _ = messages::read::<Setup>(&mut &stream[..]);
        let _ = LauncherReport::decode(&stream);
    }
}

#[test]
fn any_networks_and_summaries_that_decode_can_be_used() {
    for seed in damage::seeds(2000) {
        let mut summary = Summary::default();
        for event in damage::value(&events(), &mut Rng::with_seed(seed)) {
            match event {
                Event::Ready(network) => drop(network.ranked_addresses(&[&network])),
                Event::Report { report: LauncherReport::Summary(job, usages), .. } => {
                    summary.add(job, "a", usages)
                }
                _ => {}
            }
        }
        summary.describe();
    }
}
