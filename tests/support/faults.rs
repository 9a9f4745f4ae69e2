//! Random faults on a [`wire`](super::wire): flipped bits, resets and outages.
//!
//! Each direction of each connection gets its fault after a random number of packets, which is as
//! often below 10 as between 100 and 1,000. So a handshake or a quiet link is hit as well as a busy one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::hosts::Hosts;
use super::wire::Packet;

/// Numbers of faults that are still to happen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Faults {
    pub flips: usize,
    pub resets: usize,
    pub outages: usize,
}

/// Hosts whose network has faults until all of them have happened.
pub struct FaultyHosts {
    pub hosts: Arc<Hosts>,
    left: Arc<Mutex<Faults>>,
}

impl FaultyHosts {
    /// See [`Hosts::on_wire`].
    pub fn new(count: usize, delay: Duration, faults: Faults, seed: u64) -> Option<Self> {
        let left = Arc::new(Mutex::new(faults));
        let mut injector = Injector {
            left: left.clone(),
            rng: Rng::with_seed(seed),
            countdowns: HashMap::new(),
            outage: None,
        };
        let hosts = Hosts::on_wire(count, delay, move |packet| injector.passes(packet))?;
        Some(Self { hosts: Arc::new(hosts), left })
    }

    pub fn have_all_happened(&self) -> bool {
        *self.left.lock().unwrap() == Faults::default()
    }
}

struct Injector {
    left: Arc<Mutex<Faults>>,
    rng: Rng,
    countdowns: HashMap<([usize; 2], [u16; 2]), usize>,
    /// The host that is cut off, and until when.
    outage: Option<(usize, Instant)>,
}

impl Injector {
    fn passes(&mut self, packet: &mut Packet) -> bool {
        let Self { rng, countdowns, .. } = self;
        self.outage.take_if(|(_, end)| Instant::now() > *end);
        if self.outage.is_some_and(|(host, _)| packet.hosts().contains(&host)) {
            return false;
        } else if packet.payload().is_empty() && !packet.is_syn() {
            return true;
        }
        let direction = (packet.hosts(), packet.ports());
        let countdown =
            countdowns.entry(direction).or_insert_with(|| 1000_f64.powf(rng.f64()) as _);
        *countdown -= 1;
        if *countdown > 0 {
            return true;
        }
        countdowns.remove(&direction);
        let left = &mut *self.left.lock().unwrap();
        let choice = rng.usize(..(left.flips + left.resets + left.outages).max(1));
        if choice < left.flips {
            if !packet.payload().is_empty() {
                packet.flip(rng.usize(..8 * packet.payload().len()));
                left.flips -= 1;
            }
        } else if choice < left.flips + left.resets {
            if rng.bool() {
                packet.reset()
            } else {
                packet.reset_both_ends()
            }
            left.resets -= 1;
        } else if left.outages > 0 && self.outage.is_none() {
            // One outage in ten is so long that the connections are given up.
            let length = if rng.u8(..10) == 0 { 2000 } else { rng.u64(1..300) };
            self.outage = Some((packet.hosts()[0], Instant::now() + Duration::from_millis(length)));
            left.outages -= 1;
            return false;
        }
        true
    }
}
