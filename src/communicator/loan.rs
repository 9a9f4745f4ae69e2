//! Lending callers' buffers to the engine. This is the one place that vouches for their lifetime.
//!
//! A blocking call does not return, or unwind, before the engine has let go. An asynchronous call
//! moves its buffers to where the engine keeps them alive, so nothing depends on the handle's
//! destructor, which `mem::forget` can skip.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Communicator;
use super::call::{Call, Outline};
use crate::backend::{Operands, Output};
use crate::buffer::{Buffer, BufferMut, Location, Region, Shape};
use crate::device::Span;
use crate::element::{Element, Sealed};
use crate::engine::{Completion, Launch, Operation, Reply};
use crate::error::{Result, error};
use crate::linux::Block;
use crate::pending::{Pending, Submitted};
use crate::protocol::{Extents, Kind, Request, Signature, limits};

/// Buffers that are borrowed for `'a`.
pub(super) struct Loan<'a> {
    outline: Outline,
    operands: Operands,
    spans: Vec<Span>,
    blocks: Vec<Arc<Block>>,
    borrow: PhantomData<&'a mut ()>,
}

impl<'a> Loan<'a> {
    pub fn read<B: Buffer + ?Sized + 'a>(buffers: impl IntoIterator<Item = &'a B>) -> Self {
        let mut loan = Self::empty::<B>();
        for buffer in buffers {
            loan.add(buffer.locate(), buffer.dimensions(), false);
        }
        loan
    }

    pub fn write<B: BufferMut + ?Sized + 'a>(buffers: impl IntoIterator<Item = &'a mut B>) -> Self {
        let mut loan = Self::empty::<B>();
        for buffer in buffers {
            let shape = buffer.dimensions().map(Shape::from);
            loan.add(buffer.locate_mut(), shape.as_deref(), true);
        }
        loan
    }

    fn empty<B: Buffer + ?Sized>() -> Self {
        let (operands, spans, blocks, borrow) = Default::default();
        Self { outline: Outline::new(B::Element::DTYPE), operands, spans, blocks, borrow }
    }

    fn add<T: Element>(&mut self, location: Location<T>, shape: Option<&[usize]>, writable: bool) {
        match location {
            Location::Host(elements) => {
                self.outline.add(elements.len(), shape);
                // SAFETY: the buffer is borrowed for as long as the loan, exclusively if it is
                // writable, and both ways to submit a loan extend that to the end of the operation.
                self.operands.buffers.push(unsafe { Region::new(elements, writable) });
            }
            Location::Shared(elements, block) => {
                self.blocks.push(block);
                self.add(Location::Host(elements), shape, writable);
            }
            Location::Device(span) => {
                self.outline.add(span.len(), shape);
                self.outline.on_device = true;
                self.spans.push(span);
            }
        }
    }
}

impl Communicator {
    /// Takes this rank's turn for `name` without an operation, so that the others' fails with `reason`
    /// instead of waiting. It is for a layer above that has refused a call's arguments itself.
    pub fn refuse(&self, name: &str, reason: &str) -> Result<()> {
        let (driver, scope) = (&self.0.engine.driver, &self.0.place.scope);
        driver.check_process()?;
        let name = &name[..name.floor_char_boundary(limits::NAME_BYTES)];
        let reason =
            format!("{name:?}: {}", &reason[..reason.floor_char_boundary(limits::NAME_BYTES)]);
        let Some(hold) = self.0.names.lock().hold(name, Signature::Refused(reason.into())) else {
            return Err(error!(
                InvalidArgument,
                "this rank already has an operation called {name:?}"
            ));
        };
        let request = Request::new(scope.rank, hold.descriptor().clone(), Extents::new(), None);
        driver.submit(scope, request, Operation::refused()).map(|()| driver.nudge())
    }

    pub(super) fn run(&self, call: Call<'_>, loan: Loan<'_>) -> Result<Vec<Output>> {
        let completion = Completion::new(());
        let submitted = self.submit(call, loan, completion.clone())?;
        self.0.engine.driver.wait(&completion, None);
        let result = completion.take().expect("a wait without a deadline ends with the result");
        submitted.end(result).map(outputs)
    }

    /// `lend` borrows the tensors from `buffers`, and `finish` makes the result.
    pub(super) fn start<B: Send + 'static, T>(
        &self,
        call: Call<'_>,
        buffers: B,
        lend: impl Fn(&mut B) -> Loan<'_> + Send + Sync + 'static,
        finish: impl FnOnce(Vec<Output>, B) -> T + Send + Sync + 'static,
    ) -> Pending<T, B> {
        // The buffers are borrowed only once they are in their final place, since an array's
        // elements move with it. `Pending` leaves them alone until the operation is done.
        let completion = Completion::new(Mutex::new(None));
        let submitted =
            self.submit(call, lend(completion.payload.lock().insert(buffers)), completion.clone());
        let driver = self.0.engine.driver.clone();
        match &submitted {
            Ok(_) => driver.nudge(),
            Err(error) => completion.complete(Err(error.clone())),
        }
        let touch = move |buffers: &mut B| drop(lend(buffers));
        Pending::new(completion, driver, submitted.unwrap_or_default(), touch, |reply, buffers| {
            finish(outputs(reply), buffers)
        })
    }

    /// After an error the engine holds nothing of the loan.
    fn submit(
        &self,
        call: Call<'_>,
        loan: Loan<'_>,
        completion: Arc<Completion>,
    ) -> Result<Submitted> {
        // First, since a fork may have left any lock taken.
        self.engine().driver.check_process()?;
        let Call { name, kind, .. } = call;
        if name.len() > limits::NAME_BYTES {
            // No rank can submit this name, so there is no turn to take.
            let (start, len) = (&name[..name.floor_char_boundary(40)], name.len());
            return Err(error!(
                InvalidArgument,
                "{kind} {start:?}...: the name has {len} bytes; the limit is {}",
                limits::NAME_BYTES
            ));
        }
        let described =
            call.describe(loan.outline, self.size()).and_then(|(signature, extents)| {
                Ok((signature, extents, self.hand_over(&loan.spans)?))
            });
        let (signature, mut extents, launch, refusal) = match described {
            Ok((signature, extents, launch)) => (signature, extents, launch, None),
            Err(why) => {
                let refusal = error!(InvalidArgument, "{kind} {name:?}: {why}");
                (Signature::Refused(refusal.message().into()), Extents::new(), None, Some(refusal))
            }
        };
        let Some(hold) = self.0.names.lock().hold(name, signature) else {
            return Err(error!(
                InvalidArgument,
                "{kind} {name:?}: this rank already has an operation of that name. Wait for its \
                 handle first, or give each tensor a name of its own"
            ));
        };
        let mut exposed = Vec::new();
        if let (Kind::Allreduce(_), None, Some(addresses)) =
            (kind, &refusal, self.addresses(&loan.blocks))
        {
            (extents, exposed) = (addresses, loan.blocks);
        }
        let (driver, scope) = (&self.0.engine.driver, &self.0.place.scope);
        let device = launch.as_ref().map(|launch| launch.payload.device() as u16);
        let request = Request::new(scope.rank, hold.descriptor().clone(), extents, device);
        if let Some(refusal) = refusal {
            driver.submit(scope, request, Operation::refused())?;
            driver.nudge();
            return Err(refusal);
        }
        let operation = Operation::new(loan.operands, launch.clone(), completion).exposing(exposed);
        driver.submit(scope, request, operation)?;
        Ok(Submitted { hold: Some(hold), launch })
    }

    /// Where the other ranks find these shared buffers, if all of them can.
    fn addresses(&self, blocks: &[Arc<Block>]) -> Option<Extents> {
        let heap =
            self.engine().heap.as_ref().filter(|_| !blocks.is_empty() && self.0.shares_memory)?;
        blocks.iter().map(|block| block.address_in(heap)).collect()
    }

    fn hand_over(&self, spans: &[Span]) -> Result<Option<Launch>, String> {
        if spans.is_empty() {
            return Ok(None);
        }
        let handover = self.engine().gpus.admit(spans, self.served_device())?;
        Ok(Some(Completion::new(Arc::new(handover))))
    }
}

fn outputs(reply: Reply) -> Vec<Output> {
    match reply {
        Reply::Outputs(outputs) => outputs,
        _ => unreachable!("an operation on tensors ends in outputs"),
    }
}
