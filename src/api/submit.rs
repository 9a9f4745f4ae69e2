//! The one way into the engine for calls on tensors.
//!
//! This file also vouches for the lifetime of the callers' buffers. A blocking call does not return,
//! or unwind, before the engine has let go of them. An asynchronous call moves them to a place where
//! the engine keeps them alive, so nothing depends on the handle's destructor, which `mem::forget`
//! can skip.
#![allow(unsafe_code)]

use std::sync::Arc;

use proto::{Descriptor, Envelope, Kind, Name, RankArgs, Signature, limits};

use super::call::{Call, UNNAMED, known_result_bytes};
use super::names::NameGuard;
use super::pending::{CallGuards, IfDropped};
use super::{Communicator, Pending};
use crate::buffer::{Buffer, BufferMut, Location, Output, Owned, RawTensor, RawTensors, Regions};
use crate::collective::{AllValues, HostTensors};
use crate::config::small_allreduce::INLINE_VALUES_BYTES;
use crate::engine::{
    Completion, DeviceCall, DeviceLaunch, Extras, Operation, RankInSet, Recycled, Reply,
    UnnegotiatedCall, is_in_callback,
};
use crate::error::{Result, error};

impl Communicator {
    /// Checks a call and puts it into the engine's inbox. The caller must then wait or notify the engine.
    /// A small call may be done when this returns, if the caller `will_wait` at once or usually does.
    ///
    /// A call that is refused for its arguments still takes its round, so that the other ranks fail
    /// too. After any error, the engine holds none of the tensors and never uses `completion`.
    ///
    /// # Safety
    ///
    /// The tensors must stay borrowed until `completion` is done.
    #[inline]
    pub(super) unsafe fn submit(
        &self,
        call: &Call<'_>,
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
        let mut args = RankArgs::default();
        let mut operation = Operation::default();
        let checked = call.check(&tensors, self.rank(), self.size(), &mut args);
        if let Err(why) =
            checked.and_then(|()| self.place(call, &tensors, &mut operation, &mut args))
        {
            let refusal = error!(InvalidArgument, "{call}: {why}");
            self.refuse_call(call, &refusal.to_string())?;
            return Err(refusal);
        }
        let launch = operation.launch.clone();
        let name = self.describe(
            call,
            |known| call.has_signature(&tensors, known),
            || call.signature(&tensors),
        )?;
        if launch.is_none() {
            operation.tensors = host_tensors(tensors);
        }
        let is_tried = will_wait || name.habit().is_alone();
        if is_tried && self.try_unnegotiated(&name, &args, &mut operation.tensors, &completion) {
            return Ok(CallGuards { name: Some(name), launch });
        }
        if will_wait && matches!(call.kind, Kind::Allreduce(_)) {
            inline_values(name.descriptor(), &operation.tensors, self.size(), &mut args);
        }
        operation.completion = Some(completion);
        if launch.is_some()
            && let Some(backend) = self.engine().device_backend()
        {
            args.launch = backend.admit(DeviceCall {
                rank: self.global_rank(),
                descriptor: name.descriptor(),
                args: &args,
                operation: &operation,
                knows_rows: call.is_even || call.parts.is_some(),
            });
        }
        self.send_request(&name, &mut args, operation, will_wait)?;
        Ok(CallGuards { name: Some(name), launch })
    }

    /// Runs a small call of the whole job on one host at once if it can. It then completes the call, and
    /// returns true.
    pub(super) fn try_unnegotiated(
        &self,
        name: &NameGuard,
        args: &RankArgs,
        tensors: &mut [Regions],
        completion: &Completion,
    ) -> bool {
        let descriptor = name.descriptor();
        let size = self.size();
        let is_whole_host = self.0.shares_memory && size == self.engine().layout.size();
        if !is_whole_host || !UnnegotiatedCall::may_fit(descriptor, size) {
            return false;
        }
        let (digest, outputs) = (name.digest(), Vec::new());
        let mut call = UnnegotiatedCall { descriptor, digest, args, tensors, outputs };
        let has_run = self.engine().driver.run_unnegotiated(self.state(), &mut call);
        match has_run {
            true => completion.complete(Ok(Reply::Outputs(call.outputs))),
            false => name.habit().note_miss(),
        }
        has_run
    }

    /// Takes the call's round, or its place among the sends or receives, so that its peers fail.
    pub(super) fn refuse_call(&self, call: &Call<'_>, reason: &str) -> Result<()> {
        self.send_refusal(&self.describe(call, |_| false, || Signature::Refused(reason.into()))?)
    }

    /// The `signature` is made only if the call's latest one is not `is_same`. If the peer of a send or a
    /// receive is invalid, no other rank hears of the call.
    #[inline]
    fn describe(
        &self,
        call: &Call<'_>,
        is_same: impl FnOnce(&Signature) -> bool,
        signature: impl FnOnce() -> Signature,
    ) -> Result<NameGuard> {
        if !call.kind.is_transfer() {
            return self.reserve(call.name, call, is_same, signature);
        }
        let name = self.name_of_transfer(call.kind);
        let name = name.map_err(|why| error!(InvalidArgument, "{call}: {why}"))?;
        Ok(self.0.names.lock().look_up(name, signature()))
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
    #[inline]
    fn place(
        &self,
        call: &Call<'_>,
        tensors: &[RawTensor<'_>],
        operation: &mut Operation,
        args: &mut RankArgs,
    ) -> Result<(), String> {
        let (engine, kind) = (self.engine(), call.kind);
        let regions = tensors.iter().map(|tensor| &tensor.regions);
        match tensors.first().map(|tensor| tensor.regions.input.location()) {
            Some(Location::Device(_)) => {
                let backend =
                    engine.device_backend().ok_or("this build lacks the `cuda` feature")?;
                let result_bytes = known_result_bytes(kind, tensors, self.rank(), self.size());
                let regions = Vec::from_iter(regions);
                let operands = backend.accept(&regions, &result_bytes, self.served_device())?;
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
                if let Some((offsets, exposed)) = regions.map(expose).collect() {
                    args.shared_offsets = offsets;
                    operation.extras = Some(Extras { on_finish: None, exposed }.into());
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// `title` is how an error refers to the call.
    #[inline]
    fn reserve(
        &self,
        name: &str,
        title: &dyn std::fmt::Display,
        is_same: impl FnOnce(&Signature) -> bool,
        signature: impl FnOnce() -> Signature,
    ) -> Result<NameGuard> {
        let mut names = self.0.names.lock();
        if name == UNNAMED {
            return Ok(names.look_up(Name::Unnamed, signature()));
        }
        names.reserve(name, is_same, signature).ok_or_else(|| {
            error!(
                InvalidArgument,
                "{title}: this rank already has an operation of that name. Wait for its handle first, \
                 or give each tensor a name of its own"
            )
        })
    }

    #[inline]
    pub(super) fn send_request(
        &self,
        name: &NameGuard,
        args: &mut RankArgs,
        mut operation: Operation,
        will_wait: bool,
    ) -> Result<()> {
        operation.rank_in_set = self.rank_in_set();
        self.engine().driver.submit(self.state(), name.descriptor(), args, operation, will_wait)
    }

    #[inline]
    pub(super) fn rank_in_set(&self) -> RankInSet {
        RankInSet::of(self.global_rank(), &self.0.ranks)
    }

    pub(super) fn send_refusal(&self, name: &NameGuard) -> Result<()> {
        self.send_request(name, &mut RankArgs::default(), Operation::default(), false)?;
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
        let signature = || Signature::Refused(format!("{title}: {reason}").into());
        self.send_refusal(&self.reserve(name, &title, |_| false, signature)?)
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
            self.refuse_call(&call, &refusal.to_string())?;
            return Err(refusal);
        }
        let completion = Recycled::new(());
        let driver = &self.engine().driver;
        // SAFETY: the wait never unwinds, and without a deadline it ends only with the completion.
        let guards =
            unsafe { self.submit(&call, tensors.into_iter().collect(), completion.share(), true) };
        let result = guards.and_then(|guards| {
            driver.wait(self.global_rank(), &completion, None);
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
        let mut completion = Recycled::new(Owned::new(buffers));
        let driver = &self.engine().driver;
        let shared = completion.share();
        let buffers = completion.payload().as_mut().expect("it has just been put there");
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
        let guards = unsafe { self.submit(&call, tensors, shared, false) };
        if let Some(reclaimer) = reclaimer {
            // The elements are on a device, so this borrow does not reach them.
            buffers.set_reclaimer(reclaimer);
        }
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

#[inline]
fn host_tensors(tensors: RawTensors<'_>) -> HostTensors {
    match tensors.into_inner() {
        Ok([only]) => [only.regions].into(),
        Err(group) => group.into_iter().map(|tensor| tensor.regions).collect(),
    }
}

/// Puts this rank's values into the request of an allreduce, if those of all `size` ranks are few enough.
fn inline_values(call: &Descriptor, tensors: &[Regions], size: usize, args: &mut RankArgs) {
    if let Some(allreduce) = AllValues::new(&call.signature, size, size)
        && allreduce.wire_bytes() <= INLINE_VALUES_BYTES / size
    {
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
