//! The message that rank 0 passes through a store, and its forms as bytes and as text.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::error::{Result, error};

/// The size of the message. In hexadecimal, it must fit in one of PMI's lines of 1,024 bytes.
pub(super) const MESSAGE_BYTES: usize = 400;
/// An address takes up to 20 bytes of the message.
pub(super) const MAX_ADDRESSES: usize = 16;

pub(super) type Message = [u8; MESSAGE_BYTES];

/// Why a message was not passed on.
pub(super) enum Failure {
    /// The store cannot be used. The text completes a sentence that starts with "but".
    Unusable(String),
    /// Some rank has not come to the exchange.
    TimedOut,
}

/// What rank 0 tells the other ranks.
#[derive(Serialize, Deserialize)]
pub(crate) struct Contact {
    pub addresses: Vec<SocketAddr>,
    pub secret: [u8; 32],
}

pub(super) fn encode(contact: Result<Contact>) -> Message {
    let contact = contact.map_err(|why| {
        let why = why.to_string();
        why[..why.floor_char_boundary(MESSAGE_BYTES - 8)].to_owned()
    });
    let mut message = [0; MESSAGE_BYTES];
    postcard::to_slice(&contact, &mut message).expect("both forms are limited in size");
    message
}

pub(super) fn decode(message: &Message) -> Result<Contact> {
    match postcard::from_bytes::<Result<Contact, String>>(message) {
        Ok(Ok(contact)) if !contact.addresses.is_empty() => Ok(contact),
        Ok(Err(why)) => Err(error!(Startup, "rank 0 cannot set up the rendezvous: {why}")),
        _ => Err(error!(Startup, "rank 0 has sent no address. Do all ranks run one version?")),
    }
}

/// The key under which this process's `count`-th message is stored. A store keeps a key's first
/// value, so each job of a process needs a new key.
pub(super) fn key(count: usize) -> String {
    format!("ringfuse-{count}")
}

/// Both stores hold text.
pub(super) fn to_hex(message: &Message) -> String {
    message.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(super) fn from_hex(text: &str) -> Result<Message, Failure> {
    let byte = |index: usize| u8::from_str_radix(text.get(2 * index..2 * index + 2)?, 16).ok();
    let bytes: Option<Vec<u8>> = (0..MESSAGE_BYTES).map(byte).collect();
    let damaged = || Failure::Unusable("its store has damaged rank 0's address".to_owned());
    bytes.and_then(|bytes| bytes.try_into().ok()).ok_or_else(damaged)
}
