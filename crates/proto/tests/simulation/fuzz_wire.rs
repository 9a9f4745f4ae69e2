//! Fuzzes the decoder of control messages.
//!
//!     cargo fuzz run --sanitizer none wire -- -max_total_time=600
#![no_main]

mod wire_checks;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match bytes.split_first() {
    // Random lengths seldom fit, so these get frames around their parts.
    Some((..128, rest)) => {
        let frame = |body: &[u8]| [&(body.len() as u32).to_le_bytes(), body].concat();
        let frames = rest.split(|&byte| byte == 0xfe).flat_map(frame);
        wire_checks::decoder(&bytes[..1].iter().copied().chain(frames).collect::<Vec<_>>());
    }
    _ => drop(wire_checks::decoder(bytes)),
});
