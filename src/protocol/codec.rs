//! Messages as bytes. A frame is a little-endian `u32` length and a message in postcard's format.
//!
//! Each direction of a link has a dictionary that only the sender changes: a descriptor is sent
//! once, and by its number from then on. The link is ordered, so both ends always agree. When the
//! dictionary is full the sender starts a new one, which bounds it under ever-new names.

use std::convert::Infallible;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{Descriptor, Key, Message, limits};

/// The most that a dictionary holds, as [`Descriptor::weight`] counts: over 20,000 tensors.
const DICTIONARY_BYTES: usize = 6 << 20;
const HEADER: usize = size_of::<u32>();

#[derive(Serialize, Deserialize)]
enum Reference {
    Known(u32),
    /// Takes the next free number, or replaces the descriptor that has this one.
    Define(u32, Arc<Descriptor>),
    /// Empties the dictionary and takes number 0.
    Restart(Arc<Descriptor>),
}

pub(crate) struct Encoder {
    /// One number for each key, so that a name whose shape keeps changing fills nothing up.
    numbers: HashMap<Key, (u32, Arc<Descriptor>)>,
    weight: usize,
    capacity: usize,
}

impl Encoder {
    pub fn new() -> Self {
        Self::with_capacity(DICTIONARY_BYTES)
    }

    pub fn with_capacity(capacity: usize) -> Self {
        Self { numbers: HashMap::default(), weight: 0, capacity }
    }

    /// Appends one frame to `out`.
    pub fn encode(&mut self, message: Message, out: &mut Vec<u8>) {
        let Ok(message) = message.try_map(|descriptor| Ok::<_, Infallible>(self.refer(descriptor)));
        let start = out.len();
        out.extend([0; HEADER]);
        *out = postcard::to_extend(&message, std::mem::take(out)).expect("a Vec takes any message");
        let length = (out.len() - start - HEADER) as u32;
        out[start..start + HEADER].copy_from_slice(&length.to_le_bytes());
    }

    fn refer(&mut self, descriptor: Arc<Descriptor>) -> Reference {
        let (number, replaced) = match self.numbers.get(&descriptor.key) {
            Some((number, known)) if *known == descriptor => return Reference::Known(*number),
            Some((number, known)) => (*number, known.weight()),
            None => (self.numbers.len() as u32, 0),
        };
        self.weight = self.weight - replaced + descriptor.weight();
        let restart = self.weight > self.capacity;
        if restart {
            self.numbers.clear();
            self.weight = descriptor.weight();
        }
        self.numbers
            .insert(descriptor.key.clone(), (if restart { 0 } else { number }, descriptor.clone()));
        if restart { Reference::Restart(descriptor) } else { Reference::Define(number, descriptor) }
    }
}

#[derive(Default)]
pub(crate) struct Decoder {
    descriptors: Vec<Arc<Descriptor>>,
    weight: usize,
}

impl Decoder {
    /// Takes one frame off the front of `bytes`, if all of it is there.
    pub fn decode(&mut self, bytes: &mut &[u8]) -> Result<Option<Message>, String> {
        let Some((header, rest)) = bytes.split_first_chunk::<HEADER>() else { return Ok(None) };
        let length = u32::from_le_bytes(*header) as usize;
        if length > limits::FRAME_BYTES {
            return Err(format!(
                "a frame of {length} bytes is over the limit of {}",
                limits::FRAME_BYTES
            ));
        }
        let Some((frame, rest)) = rest.split_at_checked(length) else { return Ok(None) };
        *bytes = rest;
        let message: Message<Reference> =
            postcard::from_bytes(frame).map_err(|why| why.to_string())?;
        message.try_map(|reference| self.resolve(reference)).map(Some)
    }

    fn resolve(&mut self, reference: Reference) -> Result<Arc<Descriptor>, String> {
        let (number, descriptor) = match reference {
            Reference::Known(number) => {
                let known = self.descriptors.get(number as usize);
                return known.cloned().ok_or_else(|| format!("descriptor {number} is unknown"));
            }
            Reference::Define(number, descriptor) => (number as usize, descriptor),
            Reference::Restart(descriptor) => {
                self.descriptors.clear();
                self.weight = 0;
                (0, descriptor)
            }
        };
        self.weight += descriptor.weight();
        if number == self.descriptors.len() {
            self.descriptors.push(descriptor.clone());
        } else if let Some(known) = self.descriptors.get_mut(number) {
            self.weight -= std::mem::replace(known, descriptor.clone()).weight();
        } else {
            return Err(format!("descriptor {number} is out of sequence"));
        }
        if self.weight > DICTIONARY_BYTES && self.descriptors.len() > 1 {
            return Err("the dictionary is over its limit".to_owned());
        }
        Ok(descriptor)
    }
}
