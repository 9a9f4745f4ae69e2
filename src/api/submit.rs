//! The one way into the engine for calls on tensors.
//!
//! This file also vouches for the lifetime of the callers' buffers. A blocking call does not return,
//! or unwind, before the engine has let go of them. An asynchronous call moves them to a place where
//! the engine keeps them alive, so nothing depends on the handle's destructor, which `mem::forget`
//! can skip.
#![allow(unsafe_code)]

use std::sync::Arc;

use parking_lot::Mutex;
use proto::{Descriptor, Envelope, Key, Kind, Name, RankArgs, Request, SetId, Signature, limits};

use super::call::{Call, UNNAMED, known_result_bytes};
use super::names::NameGuard;
use super::pending::{CallGuards, IfDropped};
use super::{Communicator, Pending};
use crate::buffer::{Buffer, BufferMut, Location, Output, Owned, RawTensor, RawTensors, Regions};
use crate::collective::AllValues;
use crate::config::small_allreduce::INLINE_VALUES_BYTES;
use crate::engine::{Completion, DeviceLaunch, Operation, Reply, UnnegotiatedCall, is_in_callback};
use crate::error::{Result, error};

impl Communicator {
    /// Checks a call and puts it into the engine's inbox. The caller must then wait or notify the engine.
    /// If it `will_wait` at once, a small allreduce may be done when this returns.
    ///
    /// A call that is refused for its arguments still takes its round, so that the other ranks fail
    /// too. After any error, the engine holds none of the tensors and never uses `completion`.
    ///
    /// # Safety
    ///
    /// The tensors must stay borrowed until `completion` is done.
    pub(super) unsafe fn submit(
        &self,
        call: Call<'_>,
        tensors: RawTensors<'_>,
        completion: Arc<Completion>,
        will_wait: bool,
    ) -> Result<CallGuards> {
        // This comes first, since a fork may have left any lock held.
        self.engine().driver.check_process()?;
        if call.name.len() > limits::NAME_BYTES {
            // No rank can submit this name, so there is no round to take.
            let len = call.name.len();
            let limit = limits::NAME_BYTES;
            return Err(error!(
                InvalidArgument,
                "{call}: the name has {len} bytes; the limit is {limit}"
            ));
        }
        let mut operation = Operation { completion: Some(completion), ..Operation::default() };
        let checked = call.check(&tensors, self.rank(), self.size());
        operation.operands.tensors = tensors.into_iter().map(|tensor| tensor.regions).collect();
        let checked = checked.and_then(|(signature, mut args)| {
            self.place(call.kind, &signature, &mut operation, &mut args)?;
            Ok((signature, args))
        });
        let (signature, mut args) = match checked {
            Ok(checked) => checked,
            Err(why) => {
                let refusal = error!(InvalidArgument, "{call}: {why}");
                self.refuse_call(call, &refusal.to_string())?;
                return Err(refusal);
            }
        };
        let launch = operation.launch.clone();
        if call.kind.is_transfer() {
            self.post(call, signature, args, operation)?;
            return Ok(CallGuards { name: None, launch });
        }
        let name = self.reserve(call.name, &call, signature)?;
        let descriptor = name.descriptor();
        let size = self.size();
        if will_wait && let Some(allreduce) = AllValues::new(&descriptor.signature, size, size) {
            let tensors = &mut operation.operands.tensors[..];
            if self.try_unnegotiated(&name, allreduce, tensors) {
                operation.finish(Ok(Reply::DONE));
                return Ok(CallGuards { name: Some(name), launch });
            }
            inline_values(allreduce, tensors, size, &mut args);
        }
        self.send_request(&name, args, operation)?;
        Ok(CallGuards { name: Some(name), launch })
    }

    /// Runs a small allreduce on one host at once if it can, and then returns true.
    fn try_unnegotiated(
        &self,
        name: &NameGuard,
        allreduce: AllValues<'_>,
        tensors: &mut [Regions],
    ) -> bool {
        let descriptor = name.descriptor();
        let is_whole_host = self.0.shares_memory && descriptor.key.set == SetId::WORLD;
        if !is_whole_host || !UnnegotiatedCall::fits(allreduce, self.size()) {
            return false;
        }
        let mut call = UnnegotiatedCall { descriptor, digest: name.digest(), allreduce, tensors };
        self.engine().driver.run_unnegotiated(self.state(), &mut call)
    }

    /// Takes the call's round, or its place among the sends or receives, so that its peers fail.
    pub(super) fn refuse_call(&self, call: Call<'_>, reason: &str) -> Result<()> {
        if !call.kind.is_transfer() {
            return self.send_refusal(call.name, &call, reason);
        }
        let signature = Signature::Refused(reason.into());
        let args = RankArgs::default();
        self.post(call, signature, args, Operation::default())?;
        self.engine().driver.notify();
        Ok(())
    }

    /// Sends the request of a send or a receive. If its peer is invalid, no other rank hears of it.
    fn post(
        &self,
        call: Call<'_>,
        signature: Signature,
        args: RankArgs,
        operation: Operation,
    ) -> Result<()> {
        let name = self.name_of_transfer(call.kind);
        let name = name.map_err(|why| error!(InvalidArgument, "{call}: {why}"))?;
        let key = Key { set: self.state().id, name };
        let request = Request::new(self.global_rank(), Descriptor { key, signature }.into(), args);
        self.engine().driver.submit(self.state(), request, operation)
    }

    fn name_of_transfer(&self, kind: Kind) -> Result<Name, String> {
        let me = self.global_rank();
        let size = self.size();
        let peer = |rank: usize| {
            let out_of_range =
                || format!("rank {rank} is out of range for a communicator of size {size}");
            self.0.ranks.nth(rank).ok_or_else(out_of_range)
        };
        match kind {
            Kind::Send { to, tag } => {
                Ok(Name::Send(Envelope { to: peer(to)?, tag, from: Some(me) }))
            }
            Kind::Receive { from, tag } => {
                Ok(Name::Receive(Envelope { to: me, tag, from: from.map(peer).transpose()? }))
            }
            _ => unreachable!("a collective has a name"),
        }
    }

    /// Does what the location of the tensors calls for. Device memory goes to the device backend. If all
    /// inputs are in shared buffers, the other ranks are told where to find them.
    fn place(
        &self,
        kind: Kind,
        signature: &Signature,
        operation: &mut Operation,
        args: &mut RankArgs,
    ) -> Result<(), String> {
        let engine = self.engine();
        let tensors = &mut operation.operands.tensors;
        match tensors.first().map(|tensor| tensor.input.location()) {
            Some(Location::Device(_)) => {
                let backend =
                    engine.device_backend().ok_or("this build lacks the `cuda` feature")?;
                let result_bytes = known_result_bytes(signature, self.rank(), self.size());
                let operands = backend.accept(
                    &std::mem::take(tensors),
                    &result_bytes,
                    self.served_device(),
                )?;
                args.device = Some(operands.device() as u16);
                operation.launch = Some::<DeviceLaunch>(Completion::new(operands));
            }
            Some(Location::Shared(_)) if self.0.shares_memory => {
                let is_written = match kind {
                    Kind::Allreduce(_) => true,
                    Kind::Reducescatter(_) | Kind::Allgather | Kind::Broadcast { .. } => false,
                    _ => return Ok(()),
                };
                let expose = |tensor: &Regions| {
                    let is_unfit = match is_written {
                        true => tensor.output.is_some(),
                        false => tensor.input_within_output().is_some(),
                    };
                    if is_unfit {
                        return None;
                    }
                    let Location::Shared(block) = tensor.input.location() else { return None };
                    let start = tensor.input.address();
                    let address = block.address_in(engine.heap.as_ref()?, start)?;
                    let written = start..start + if is_written { tensor.input.len() } else { 0 };
                    Some((address, (block.clone(), written)))
                };
                let exposed: Option<_> = tensors.iter().map(expose).collect();
                (args.shared_offsets, operation.exposed) = exposed.unwrap_or_default();
            }
            _ => {}
        }
        Ok(())
    }

    /// `title` is how an error refers to the call.
    fn reserve(
        &self,
        name: &str,
        title: &dyn std::fmt::Display,
        signature: Signature,
    ) -> Result<NameGuard> {
        self.0.names.lock().reserve(name, signature).ok_or_else(|| {
            error!(
                InvalidArgument,
                "{title}: this rank already has an operation of that name. Wait for its handle first, \
                 or give each tensor a name of its own"
            )
        })
    }

    fn send_request(&self, name: &NameGuard, args: RankArgs, operation: Operation) -> Result<()> {
        let request = Request::new(self.global_rank(), name.descriptor().clone(), args);
        self.engine().driver.submit(self.state(), request, operation)
    }

    fn send_refusal(&self, name: &str, title: &dyn std::fmt::Display, reason: &str) -> Result<()> {
        let name = self.reserve(name, title, Signature::Refused(reason.into()))?;
        self.send_request(&name, RankArgs::default(), Operation::default())?;
        self.engine().driver.notify();
        Ok(())
    }

    /// Makes the other ranks' next operation called `name` fail with `reason`, instead of waiting for
    /// this rank. `name` may be [`UNNAMED`].
    ///
    /// Call this in place of the operation if your own code finds that it cannot make the call, for
    /// example because it ran out of memory. This rank's next use of `name` then still matches the
    /// next use on the other ranks. ringfuse does the same by itself when it refuses a call's arguments.
    pub fn refuse(&self, name: &str, reason: &str) -> Result<()> {
        self.engine().driver.check_process()?;
        let [name, reason] =
            [name, reason].map(|it| &it[..it.floor_char_boundary(limits::NAME_BYTES)]);
        let title = if name == UNNAMED { "unnamed call".to_owned() } else { format!("{name:?}") };
        self.send_refusal(name, &title, &format!("{title}: {reason}"))
    }

    /// A blocking call.
    pub(super) fn run<'a>(
        &self,
        call: Call<'_>,
        tensors: impl IntoIterator<Item = RawTensor<'a>>,
    ) -> Result<Vec<Output>> {
        if is_in_callback() {
            let why = "a waker or a destructor that ringfuse runs cannot make a blocking call";
            let refusal = error!(InvalidArgument, "{call}: {why}");
            self.refuse_call(call, &refusal.to_string())?;
            return Err(refusal);
        }
        let completion = Completion::new(());
        let driver = &self.engine().driver;
        // SAFETY: the wait never unwinds, and without a deadline it ends only with the completion.
        let guards =
            unsafe { self.submit(call, tensors.into_iter().collect(), completion.clone(), true) };
        let result = guards.and_then(|guards| {
            driver.wait(&completion, None);
            guards.end(completion.take().expect("it is done"))
        });
        result
            .map(Reply::into_outputs)
            .inspect_err(|error| driver.unreported().note_reported(error))
    }

    /// An asynchronous call. `locate` borrows the tensors from `buffers`, and `finish` makes the result.
    pub(super) fn start<B: Send + 'static, T: 'static>(
        &self,
        call: Call<'_>,
        buffers: B,
        locate: impl Fn(&mut B) -> RawTensors<'_> + Send + Sync + 'static,
        finish: impl FnOnce(Vec<Output>, B) -> T + Send + Sync + 'static,
    ) -> Pending<T, B> {
        self.start_owning(call, buffers, locate, |outputs, it| finish(outputs, it.into_inner()))
    }

    /// [`start`](Self::start) for a call whose result does not include its buffers.
    pub(super) fn start_owning<B: Send + 'static, T: 'static>(
        &self,
        call: Call<'_>,
        buffers: B,
        locate: impl Fn(&mut B) -> RawTensors<'_> + Send + Sync + 'static,
        finish: impl FnOnce(Vec<Output>, Owned<B>) -> T + Send + Sync + 'static,
    ) -> Pending<T, B> {
        let completion = Completion::new(Mutex::new(None));
        let driver = &self.engine().driver;
        let mut payload = completion.payload.lock();
        let buffers = payload.insert(Owned::new(buffers));
        let tensors = locate(buffers);
        let reclaimer = tensors
            .iter()
            .find(|it| it.regions.input.is_on_device())
            .and_then(|it| self.engine().device_backend()?.reclaimer(it.regions.input.location()));
        let bytes: usize = tensors.iter().map(RawTensor::bytes).sum();
        let has_foreign_result = tensors.iter().any(|tensor| tensor.has_foreign_result);
        let if_dropped = IfDropped {
            bytes: bytes.try_into().unwrap_or(u32::MAX),
            error_matters: has_foreign_result || matches!(call.kind, Kind::Send { .. }),
            ..IfDropped::of(self.state().rank)
        };
        // SAFETY: the buffers are borrowed only once they are in their final place, since the elements
        // of an array move with it. The engine keeps that place alive, and `Pending` does not touch the
        // buffers before the completion is done.
        let guards = unsafe { self.submit(call, tensors, completion.clone(), false) };
        if let Some(reclaimer) = reclaimer {
            // The elements are on a device, so this borrow does not reach them.
            buffers.set_reclaimer(reclaimer);
        }
        drop(payload);
        driver.notify();
        driver.wait_for_room(self.state().rank, None);
        let finish = move |reply: Reply, mut buffers: Owned<B>, is_in_flight| {
            if is_in_flight {
                // Borrowing the buffers again records the device's use of them on their streams, which
                // cudarc needs for its own ordering of streams.
                locate(&mut buffers);
            }
            finish(reply.into_outputs(), buffers)
        };
        Pending::new(completion, driver.clone(), guards, if_dropped, finish)
    }
}

/// Puts this rank's values into its request, if those of all `size` ranks are few enough.
fn inline_values(allreduce: AllValues<'_>, tensors: &[Regions], size: usize, args: &mut RankArgs) {
    if allreduce.wire_bytes() <= INLINE_VALUES_BYTES / size {
        args.values = vec![0; allreduce.wire_bytes()].into();
        allreduce.encode(tensors, &mut args.values);
    }
}

// The ways in which the asynchronous methods borrow their tensors.

pub(super) fn read<B: Buffer>(buffer: &mut B) -> RawTensors<'_> {
    [B::locate(buffer)].into()
}

pub(super) fn write<B: BufferMut>(buffer: &mut B) -> RawTensors<'_> {
    [buffer.locate_mut()].into()
}

pub(super) fn read_all<B: Buffer + 'static>(buffers: &mut impl AsRef<[B]>) -> RawTensors<'_> {
    (*buffers).as_ref().iter().map(B::locate).collect()
}

pub(super) fn write_all<B: BufferMut + 'static>(buffers: &mut impl AsMut<[B]>) -> RawTensors<'_> {
    buffers.as_mut().iter_mut().map(B::locate_mut).collect()
}

pub(super) fn read_into<I: Buffer, O: BufferMut>((input, output): &mut (I, O)) -> RawTensors<'_> {
    [I::locate(input).with_output(output.locate_mut())].into()
}
