//! One rank's sends that no receive has matched yet.
//!
//! The caller of a send must not have to wait for the receive, or two ranks that both send first would
//! deadlock. So the outbox copies the tensor, tells the caller that the send has ended, and keeps an
//! operation of its own that sends the copy. It copies a chunk at a time. If the receive comes
//! meanwhile, the copy is given up, and the tensor is sent from the caller's memory.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use proto::{DType, Key, NoRoom, Rank};

use super::inbox::Inbox;
use super::open_operations::{Open, OpenOperation, OpenOperations};
use super::{DeviceLaunch, Extras, Operation, Reply};
use crate::buffer::{Location, RawTensor};

/// One call of `progress` copies about this much.
const CHUNK_BYTES: usize = 256 << 10;
/// A copy counts as at least this much, which covers its bookkeeping and so bounds the number of copies.
const LEAST_BYTES: usize = 1 << 10;

/// The part of a device executor that copies sends.
pub(crate) trait DeviceCopier {
    /// Starts a task that copies the send's tensor. Returns the task's number, and the copy.
    fn start_copy(&mut self, rank: Rank, send: &Operation) -> (u64, DeviceLaunch);

    fn has_ended(&self, task: u64) -> bool;

    /// Tells the caller that a send has ended, whose tensor has been copied.
    fn finish_copied(&mut self, send: Operation, inbox: &Inbox);
}

pub(super) struct Outbox {
    rank: Rank,
    limit: usize,
    /// The bytes of all copies, including those that are being sent.
    used: Arc<AtomicUsize>,
    /// The operations that send copies. They are all older than those of `waiting`.
    copied: OpenOperations,
    /// The sends that still hold their callers' memory, oldest first.
    waiting: VecDeque<OpenOperation>,
    /// The copy of the first waiting send, while it is being made.
    partial: Option<(Partial, Reservation)>,
    /// Whether the last call of `progress` has found nothing to do.
    is_still: bool,
}

enum Partial {
    Host(Vec<u8>),
    /// Has the number of the task that makes the copy.
    Device(u64, DeviceLaunch),
}

/// A part of the limit, which is given back when this is dropped.
struct Reservation(Arc<AtomicUsize>, usize);

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl Outbox {
    pub fn new(rank: Rank, limit: usize) -> Self {
        Self {
            rank,
            limit,
            used: Arc::default(),
            copied: OpenOperations::default(),
            waiting: VecDeque::new(),
            partial: None,
            is_still: true,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.copied.is_empty() && self.waiting.is_empty()
    }

    pub fn push(&mut self, send: OpenOperation) {
        self.waiting.push_back(send);
    }

    /// Takes out the send of this key that has `position` older ones.
    pub fn take(&mut self, key: &Key, position: usize) -> Option<OpenOperation> {
        let Some(position) = position.checked_sub(self.copied.count(key)) else {
            return self.copied.take_at(key, position);
        };
        let (index, _) = self
            .waiting
            .iter()
            .enumerate()
            .filter(|(_, it)| it.descriptor.key == *key)
            .nth(position)?;
        if index == 0 {
            self.partial = None;
        }
        self.waiting.remove(index)
    }

    /// The oldest send for which a caller waits, if copying has come to a halt.
    pub fn no_room(&self) -> Option<NoRoom> {
        let is_wanted = |send: &OpenOperation| send.operation.is_wanted();
        let index = self.waiting.iter().position(is_wanted).filter(|_| self.is_still)?;
        let key = self.waiting[index].descriptor.key.clone();
        let older = self.waiting.range(..index).filter(|it| it.descriptor.key == key).count();
        let position = self.copied.count(&key) + older;
        let queued = self.copied.iter().count() + self.waiting.len();
        Some(NoRoom { rank: self.rank, key, position, queued })
    }

    /// The sends for which a caller may be waiting.
    pub fn waiting(&self) -> impl Iterator<Item = Open<'_>> {
        self.waiting.iter().map(OpenOperation::view)
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Operation> {
        self.partial = None;
        self.copied.drain().chain(self.waiting.drain(..).map(|send| send.operation))
    }

    /// Copies a bounded amount, and returns whether there was anything to do.
    #[inline]
    pub fn progress(
        &mut self,
        inbox: &Inbox,
        mut devices: Option<&mut (dyn DeviceCopier + 'static)>,
    ) -> bool {
        let mut done = 0;
        while done < CHUNK_BYTES
            && let Some(first) = self.waiting.front()
        {
            let is_on_device = first.operation.launch.is_some();
            let step = match devices.as_deref_mut() {
                Some(devices) if is_on_device => self.copy_on_device(inbox, devices).map(|()| 0),
                _ => self.copy_chunk(inbox),
            };
            let Some(bytes) = step else { break };
            done += bytes.max(LEAST_BYTES);
        }
        self.is_still = done == 0;
        done > 0
    }

    /// Advances the first waiting send, and returns the bytes copied. `None` while it has no room.
    fn copy_chunk(&mut self, inbox: &Inbox) -> Option<usize> {
        // A send that was refused has no tensor.
        let first = &self.waiting[0];
        let tensor = first.operation.tensors.first();
        let bytes = tensor.map_or(&[][..], |tensor| tensor.input.bytes());
        let (mut copy, reservation) = match self.partial.take() {
            Some((Partial::Host(copy), reservation)) => (copy, reservation),
            _ => (Vec::new(), self.reserve(bytes.len())?),
        };
        copy.try_reserve_exact(bytes.len() - copy.len()).ok()?;
        let count = CHUNK_BYTES.min(bytes.len() - copy.len());
        copy.extend_from_slice(&bytes[copy.len()..][..count]);
        if copy.len() < bytes.len() {
            self.partial = Some((Partial::Host(copy), reservation));
        } else {
            inbox.finish(self.replace_first(sending(copy, reservation, inbox)), Ok(Reply::DONE));
        }
        Some(count)
    }

    /// Starts or ends the copy of the first waiting send. `None` if there is nothing to do yet.
    fn copy_on_device(&mut self, inbox: &Inbox, devices: &mut dyn DeviceCopier) -> Option<()> {
        let send = &self.waiting[0].operation;
        let bytes = send.launch.as_ref()?.payload.input_bytes();
        let Some((Partial::Device(task, copy), _)) = &self.partial else {
            let reservation = self.reserve(bytes)?;
            let (task, copy) = devices.start_copy(self.rank, send);
            self.partial = Some((Partial::Device(task, copy), reservation));
            return Some(());
        };
        // If the device had no memory for the copy, the send waits for its receive.
        if !devices.has_ended(*task) || copy.payload.input_bytes() != bytes {
            return None;
        }
        let launch = Some(copy.clone());
        let reservation = self.partial.take()?.1;
        let extras = end_of_copy(reservation, inbox);
        let replacement = Operation { launch, extras, ..Operation::default() };
        devices.finish_copied(self.replace_first(replacement), inbox);
        Some(())
    }

    fn reserve(&self, bytes: usize) -> Option<Reservation> {
        let bytes = bytes.max(LEAST_BYTES);
        if bytes > self.limit - self.used.load(Relaxed) {
            return None;
        }
        self.used.fetch_add(bytes, Relaxed);
        Some(Reservation(self.used.clone(), bytes))
    }

    /// Takes out the first waiting send, and keeps `replacement` in its place.
    fn replace_first(&mut self, replacement: Operation) -> Operation {
        let mut send = self.waiting.pop_front().expect("a send is waiting");
        let callers = std::mem::replace(&mut send.operation, replacement);
        self.copied.push(send);
        callers
    }
}

/// An operation that sends `copy`, and that nobody waits for.
#[allow(unsafe_code)]
fn sending(mut copy: Vec<u8>, reservation: Reservation, inbox: &Inbox) -> Operation {
    let (start, len) = (copy.as_mut_ptr(), copy.len());
    // SAFETY: `on_finish` owns the bytes, which do not move with their `Vec`. The engine has made its
    // last use of an operation's tensors before it runs or drops that function.
    let tensor = unsafe { RawTensor::new(DType::U8, &[len], start, Location::Host, false) };
    let extras = end_of_copy((copy, reservation), inbox);
    Operation { tensors: [tensor.regions].into(), extras, ..Operation::default() }
}

/// Frees what the send of a copy has `held`. Its caller has long been told that it has succeeded.
fn end_of_copy(held: impl Send + 'static, inbox: &Inbox) -> Option<Box<Extras>> {
    let unreported = inbox.unreported.clone();
    Extras::on_finish(move |result| {
        drop(held);
        if let Err(error) = result {
            unreported.record("a send has returned, but its tensor is lost", error);
        }
    })
}
