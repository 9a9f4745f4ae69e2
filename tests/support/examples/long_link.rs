//! Connects named network namespaces by a long link that loses packets, for the benchmarks.
//!
//!     long_link ROUND_TRIP_MS LOSS NAMESPACE...
//!
//! It makes the device `eth0` in each namespace, prints a line, and then runs until it is killed.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use support::wire;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [round_trip, loss, names @ ..] = &arguments[..] else {
        return Err("usage: long_link ROUND_TRIP_MS LOSS NAMESPACE...".into());
    };
    let (delay, loss) = (Duration::from_millis(round_trip.parse()?) / 2, loss.parse::<f64>()?);
    let mut devices = Vec::new();
    for name in names {
        let namespace = File::open(format!("/run/netns/{name}"))?;
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
        devices.push(wire::make_device()?);
    }
    println!("ready");
    wire::relay(&devices, delay, |_| fastrand::f64() >= loss, || true);
    Ok(())
}
