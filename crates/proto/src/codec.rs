//! Messages as bytes.
//!
//! The body of a [frame] is a message in postcard's format, and then one [`Reference`] for each
//! descriptor in the message.
//!
//! Each direction of a link has a *dictionary* of descriptors, which only the sender changes. The
//! sender spells a descriptor out once, and refers to it by number from then on. The link is ordered,
//! so both ends always have the same dictionary. When the dictionary is full the sender starts a new
//! one, so a program that keeps inventing names or shapes needs only bounded memory.

use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::{Descriptor, Message, frame, limits};

/// The most that a dictionary holds, as [`Descriptor::footprint`] counts: over 20,000 tensors.
const DICTIONARY_BYTES: usize = 6 << 20;

#[derive(Serialize, Deserialize)]
enum Reference {
    Known(u32),
    /// The descriptor takes the next free number.
    Define(Arc<Descriptor>),
    /// The dictionary is emptied, and the descriptor takes number 0.
    Restart(Arc<Descriptor>),
}

pub struct Encoder {
    numbers: HashMap<Arc<Descriptor>, u32>,
    footprint: usize,
    capacity: usize,
}

impl Default for Encoder {
    fn default() -> Self {
        Self::with_capacity(DICTIONARY_BYTES)
    }
}

impl Encoder {
    pub fn with_capacity(capacity: usize) -> Self {
        Self { numbers: HashMap::default(), footprint: 0, capacity }
    }

    /// Appends one frame to `out`.
    pub fn encode(&mut self, mut message: Message, out: &mut Vec<u8>) {
        frame::append(out, |out| {
            let written = append(&message, out).and_then(|()| {
                message.visit_descriptors(|descriptor| append(&self.refer(descriptor), out))
            });
            written.expect("a Vec takes any message");
        });
    }

    fn refer(&mut self, descriptor: &Arc<Descriptor>) -> Reference {
        if let Some(&number) = self.numbers.get(descriptor) {
            return Reference::Known(number);
        }
        self.footprint += descriptor.footprint();
        let is_full = self.footprint > self.capacity;
        if is_full {
            self.numbers.clear();
            self.footprint = descriptor.footprint();
        }
        self.numbers.insert(descriptor.clone(), self.numbers.len() as u32);
        let reference = if is_full { Reference::Restart } else { Reference::Define };
        reference(descriptor.clone())
    }
}

#[derive(Default)]
pub struct Decoder {
    descriptors: Vec<Arc<Descriptor>>,
    footprint: usize,
}

impl Decoder {
    /// Takes one frame off the front of `bytes`, if the whole frame has arrived.
    pub fn decode(&mut self, bytes: &mut &[u8]) -> Result<Option<Message>, String> {
        let body = frame::take_body(bytes, limits::FRAME_BYTES).map_err(|why| why.to_string())?;
        let Some(mut body) = body else { return Ok(None) };
        let mut message: Message = take(&mut body)?;
        message.visit_descriptors(|descriptor| {
            *descriptor = self.resolve(take(&mut body)?)?;
            Ok::<_, String>(())
        })?;
        Ok(Some(message))
    }

    fn resolve(&mut self, reference: Reference) -> Result<Arc<Descriptor>, String> {
        let descriptor = match reference {
            Reference::Known(number) => {
                let known = self.descriptors.get(number as usize);
                return known.cloned().ok_or_else(|| format!("descriptor {number} is unknown"));
            }
            Reference::Define(descriptor) => descriptor,
            Reference::Restart(descriptor) => {
                self.descriptors.clear();
                self.footprint = 0;
                descriptor
            }
        };
        if !descriptor.is_well_formed() {
            return Err("it describes an operation that cannot exist".to_owned());
        }
        self.footprint += descriptor.footprint();
        self.descriptors.push(descriptor.clone());
        if self.footprint > DICTIONARY_BYTES && self.descriptors.len() > 1 {
            return Err("the dictionary is over its limit".to_owned());
        }
        Ok(descriptor)
    }
}

fn append(value: &impl Serialize, out: &mut Vec<u8>) -> postcard::Result<()> {
    *out = postcard::to_extend(value, std::mem::take(out))?;
    Ok(())
}

/// Decodes a value off the front of `bytes`.
fn take<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Result<T, String> {
    let (value, rest) = postcard::take_from_bytes(bytes).map_err(|why| why.to_string())?;
    *bytes = rest;
    Ok(value)
}
