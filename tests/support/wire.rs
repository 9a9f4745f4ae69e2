//! A network whose packets all pass through this process, which can read, change, delay or drop them.
//! Not every kernel has tc's netem, and netem cannot damage a packet behind TCP's checksum.

use std::collections::VecDeque;
use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

/// A TCP packet over IPv4.
pub struct Packet {
    bytes: Vec<u8>,
    /// What goes back to the sender.
    answer: Option<Box<Packet>>,
}

impl Packet {
    /// The hosts of the sender and the receiver. Host `n` has an address that ends in `n + 1`.
    pub fn hosts(&self) -> [usize; 2] {
        [15, 19].map(|at| usize::from(self.bytes[at]).wrapping_sub(1))
    }

    /// The ports of the sender and the receiver.
    pub fn ports(&self) -> [u16; 2] {
        [20, 22].map(|at| u16::from_be_bytes([self.bytes[at], self.bytes[at + 1]]))
    }

    pub fn is_syn(&self) -> bool {
        self.bytes[33] & SYN != 0
    }

    pub fn payload(&self) -> &[u8] {
        &self.bytes[self.payload_start()..]
    }

    /// Flips one bit of the payload, so that TCP does not notice.
    pub fn flip(&mut self, bit: usize) {
        let start = self.payload_start();
        self.bytes[start + bit / 8] ^= 1 << (bit % 8);
        self.set_checksums();
    }

    /// Turns the packet into a reset of its connection, as a firewall might.
    pub fn reset(&mut self) {
        let length = self.payload_start();
        self.bytes.truncate(length);
        self.bytes[2..4].copy_from_slice(&(length as u16).to_be_bytes());
        self.bytes[33] = RST | ACK;
        self.set_checksums();
    }

    /// Like [`reset`](Self::reset), but the sender gets a reset at the same moment.
    pub fn reset_both_ends(&mut self) {
        self.reset();
        let mut answer = Self { bytes: self.bytes.clone(), answer: None };
        // This swaps the addresses, the ports, and the two sequence numbers.
        for pair in [12..20, 20..24, 24..32] {
            let half = pair.len() / 2;
            answer.bytes[pair].rotate_left(half);
        }
        answer.set_checksums();
        self.answer = Some(answer.into());
    }

    fn payload_start(&self) -> usize {
        20 + 4 * usize::from(self.bytes[32] >> 4)
    }

    fn set_checksums(&mut self) {
        let bytes = &mut self.bytes;
        bytes[10..12].fill(0);
        bytes[36..38].fill(0);
        // TCP's sum covers the addresses, the protocol and the length too.
        let ip = checksum(&bytes[..20], 0);
        let tcp = checksum(&bytes[12..], 6 + bytes.len() as u64 - 20);
        bytes[10..12].copy_from_slice(&ip);
        bytes[36..38].copy_from_slice(&tcp);
    }
}

fn checksum(bytes: &[u8], start: u64) -> [u8; 2] {
    let word = |pair: &[u8]| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0));
    let sum = start + bytes.chunks(2).map(word).sum::<u64>();
    (!(((sum - 1) % 0xffff + 1) as u16)).to_be_bytes()
}

/// Makes the device `eth0` in the calling thread's network namespace. It lasts as long as the file.
#[allow(unsafe_code)]
pub fn make_device() -> io::Result<File> {
    let mut options = OpenOptions::new();
    let device =
        options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    // This is a `struct ifreq`: the name, and then the flags.
    let mut request = [0_u8; size_of::<libc::ifreq>()];
    request[..4].copy_from_slice(b"eth0");
    request[16..18].copy_from_slice(&((libc::IFF_TUN | libc::IFF_NO_PI) as i16).to_ne_bytes());
    // SAFETY: the kernel reads and writes one `ifreq`, and `request` has that size.
    match unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) } {
        0 => Ok(device),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Passes packets between the hosts' `devices` while `is_needed`. A packet arrives after `delay`, if
/// `passes` returns true for it.
pub fn relay(
    devices: &[File],
    delay: Duration,
    mut passes: impl FnMut(&mut Packet) -> bool,
    is_needed: impl Fn() -> bool,
) {
    let mut travelling = VecDeque::<(Instant, Packet)>::new();
    let mut buffer = vec![0; 1 << 16];
    let mut polled: Vec<_> = devices.iter().map(|it| PollFd::new(it, PollFlags::IN)).collect();
    while is_needed() {
        let next = travelling.front().map(|(due, _)| due.saturating_duration_since(Instant::now()));
        let timeout = Timespec::try_from(next.unwrap_or(Duration::from_millis(50))).unwrap();
        let _ = poll(&mut polled, Some(&timeout));
        for mut device in devices {
            for _ in 0..64 {
                let Ok(length) = device.read(&mut buffer) else { break };
                let mut packet = Packet { bytes: buffer[..length].to_vec(), answer: None };
                // These are IPv4 without options, and TCP.
                if buffer[0] == 0x45 && buffer[9] == 6 && passes(&mut packet) {
                    let due = Instant::now() + delay;
                    travelling.extend(packet.answer.take().map(|answer| (due, *answer)));
                    travelling.push_back((due, packet));
                }
            }
        }
        while let Some((_, packet)) = travelling.pop_front_if(|(due, _)| *due <= Instant::now()) {
            // A device refuses packets while it is down.
            let _ = devices.get(packet.hosts()[1]).map(|mut device| device.write(&packet.bytes));
        }
    }
}
