//! Fuzzes what reads bytes from the network: the decoder of control messages, and the handshake.
//!
//!     cargo fuzz run --sanitizer none wire -- -max_total_time=600
#![no_main]
#![allow(dead_code, unused_imports, reason = "the library's own source files")]

mod checks;
#[path = "../src/element.rs"]
mod element;
#[path = "../src/error.rs"]
mod error;
#[path = "../src/op.rs"]
mod op;
#[path = "../src/transport/proof.rs"]
mod proof;
#[path = "../src/protocol/mod.rs"]
mod protocol;
mod buffer {
    pub type Shape = smallvec::SmallVec<[usize; 4]>;
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match bytes.split_first() {
    Some((0, rest)) => checks::handshake(rest),
    // Random lengths seldom fit, so these get frames around their parts.
    Some((1..128, rest)) => {
        let frame = |body: &[u8]| [&(body.len() as u32).to_le_bytes(), body].concat();
        let frames = rest.split(|&byte| byte == 0xfe).flat_map(frame);
        checks::decoder(&bytes[..1].iter().copied().chain(frames).collect::<Vec<_>>());
    }
    _ => drop(checks::decoder(bytes)),
});
