//! Matches the sends of one process set with its receives.
//!
//! A receive takes the oldest send that fits it, and a send takes the oldest receive that it fits. So
//! requests with equal envelopes are matched in the order in which their rank made them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use crate::{Descriptor, Envelope, Key, LaunchMode, Name, Rank, Request};

/// A send or a receive.
pub(crate) struct Posted {
    pub rank: Rank,
    pub descriptor: Arc<Descriptor>,
    /// The GPU that holds the tensor.
    pub device: Option<u16>,
    pub launch: LaunchMode,
    pub since: Duration,
    /// How many sends and receives came before this one.
    order: u64,
}

/// A transfer that a rank awaits, with the first and the latest time at which the rank has said so.
pub(crate) struct Awaited {
    pub key: Key,
    pub since: Duration,
    pub confirmed: Duration,
}

/// No queue is empty.
type Queues = BTreeMap<Envelope, VecDeque<Posted>>;

/// The sends and receives that have no match yet.
#[derive(Default)]
pub(crate) struct Mailbox {
    sends: Queues,
    receives: Queues,
    posted: u64,
}

impl Mailbox {
    /// Returns a send and a receive if the request completes such a pair, and else keeps the request.
    pub fn post(&mut self, request: Request, now: Duration) -> Option<[Posted; 2]> {
        let Request { rank, descriptor, args, .. } = request;
        let (envelope, is_receive) = match descriptor.key.name {
            Name::Send(envelope) => (envelope, false),
            Name::Receive(envelope) => (envelope, true),
            _ => unreachable!("a collective has a round"),
        };
        let device = args.first().and_then(|(_, args)| args.device);
        let launch = args.first().map(|(_, args)| args.launch).unwrap_or_default();
        let posted = Posted { rank, descriptor, device, launch, since: now, order: self.posted };
        self.posted += 1;
        let from = |from| Envelope { from, ..envelope };
        let (ours, theirs) = if is_receive {
            (&mut self.receives, &mut self.sends)
        } else {
            (&mut self.sends, &mut self.receives)
        };
        let fitting = match envelope.from {
            None => oldest(theirs.range(envelope..=from(Some(Rank::MAX)))),
            Some(_) => {
                oldest([envelope, from(None)].iter().flat_map(|it| theirs.get_key_value(it)))
            }
        };
        let Some(fitting) = fitting else {
            ours.entry(envelope).or_default().push_back(posted);
            return None;
        };
        let queue = theirs.get_mut(&fitting).expect("it was just found");
        let other = queue.pop_front().expect("no queue is empty");
        if queue.is_empty() {
            theirs.remove(&fitting);
        }
        Some(if is_receive { [other, posted] } else { [posted, other] })
    }

    /// Removes the sends that are addressed to `rank`.
    pub fn take_sends_to(&mut self, rank: Rank) -> Vec<Posted> {
        let taken = self.sends.extract_if(.., |envelope, _| envelope.to == rank);
        taken.flat_map(|(_, sends)| sends).collect()
    }

    /// The sends of `rank`.
    pub fn sends_of(&self, rank: Rank) -> impl Iterator<Item = &Posted> {
        let queues = self.sends.iter().filter(move |(envelope, _)| envelope.from == Some(rank));
        queues.flat_map(|(_, sends)| sends)
    }

    /// Removes the send that has `position` older ones of its envelope.
    pub fn take_send(&mut self, envelope: &Envelope, position: usize) -> Option<Posted> {
        let queue = self.sends.get_mut(envelope)?;
        let send = queue.remove(position);
        if queue.is_empty() {
            self.sends.remove(envelope);
        }
        send
    }

    /// The names of the receives.
    pub fn awaited(&self) -> Vec<Name> {
        self.receives.keys().copied().map(Name::Receive).collect()
    }

    /// Removes the requests that have this name.
    pub fn take(&mut self, name: &Name) -> VecDeque<Posted> {
        let taken = match name {
            Name::Send(envelope) => self.sends.remove(envelope),
            Name::Receive(envelope) => self.receives.remove(envelope),
            _ => None,
        };
        taken.unwrap_or_default()
    }

    pub fn take_all(&mut self) -> Vec<Posted> {
        let Self { sends, receives, .. } = std::mem::take(self);
        sends.into_values().chain(receives.into_values()).flatten().collect()
    }

    /// The oldest request of each name.
    pub fn open(&self) -> impl Iterator<Item = &Posted> {
        self.sends.values().chain(self.receives.values()).map(|queue| &queue[0])
    }
}

fn oldest<'a>(
    queues: impl Iterator<Item = (&'a Envelope, &'a VecDeque<Posted>)>,
) -> Option<Envelope> {
    queues.min_by_key(|(_, queue)| queue[0].order).map(|(envelope, _)| *envelope)
}
