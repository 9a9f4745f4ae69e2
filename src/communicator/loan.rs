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
use crate::buffer::{Buffer, BufferMut, Region};
use crate::element::Sealed;
use crate::engine::{Completion, Operation, Reply};
use crate::error::{Result, error};
use crate::names::Hold;
use crate::pending::Pending;
use crate::protocol::{Extents, Request, Signature, limits};

/// Buffers that are borrowed for `'a`.
pub(super) struct Loan<'a> {
    outline: Outline,
    operands: Operands,
    borrow: PhantomData<&'a mut ()>,
}

impl<'a> Loan<'a> {
    pub fn read<B: Buffer + ?Sized + 'a>(buffers: impl IntoIterator<Item = &'a B>) -> Self {
        let mut loan = Self::empty::<B>();
        for buffer in buffers {
            loan.outline.add(buffer.elements().len(), buffer.dimensions());
            // SAFETY: the buffer is borrowed for as long as the loan, and both ways to submit a
            // loan extend that to the end of the operation.
            loan.operands.buffers.push(unsafe { Region::read(buffer) });
        }
        loan
    }

    pub fn write<B: BufferMut + ?Sized + 'a>(buffers: impl IntoIterator<Item = &'a mut B>) -> Self {
        let mut loan = Self::empty::<B>();
        for buffer in buffers {
            loan.outline.add(buffer.elements().len(), buffer.dimensions());
            // SAFETY: as in `read`, and this borrow is exclusive.
            loan.operands.buffers.push(unsafe { Region::write(buffer) });
        }
        loan
    }

    fn empty<B: Buffer + ?Sized>() -> Self {
        Self {
            outline: Outline::new(B::Element::DTYPE),
            operands: Operands::default(),
            borrow: PhantomData,
        }
    }
}

impl Communicator {
    pub(super) fn run(&self, call: Call<'_>, loan: Loan<'_>) -> Result<Vec<Output>> {
        let completion = Completion::new(());
        let _hold = self.submit(call, loan, completion.clone())?;
        self.0.engine.driver.wait(&completion, None);
        completion.take().expect("a wait without a deadline ends with the result").map(outputs)
    }

    /// `lend` borrows the tensors from `buffers`, and `finish` makes the result.
    pub(super) fn start<B: Send + 'static, T>(
        &self,
        call: Call<'_>,
        buffers: B,
        lend: impl FnOnce(&mut B) -> Loan<'_>,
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
        Pending::new(completion, driver, submitted.ok(), |reply, buffers| {
            finish(outputs(reply), buffers)
        })
    }

    /// After an error the engine holds nothing of the loan.
    fn submit(&self, call: Call<'_>, loan: Loan<'_>, completion: Arc<Completion>) -> Result<Hold> {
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
        let (signature, extents, refusal) = match call.describe(loan.outline, self.size()) {
            Ok((signature, extents)) => (signature, extents, None),
            Err(why) => {
                let refusal = error!(InvalidArgument, "{kind} {name:?}: {why}");
                (Signature::Refused(refusal.message().into()), Extents::new(), Some(refusal))
            }
        };
        let Some(hold) = self.0.names.lock().hold(name, signature) else {
            return Err(error!(
                InvalidArgument,
                "{kind} {name:?}: this rank already has an operation of that name. Wait for its \
                 handle first, or give each tensor a name of its own"
            ));
        };
        let (driver, scope) = (&self.0.engine.driver, &self.0.place.scope);
        let request =
            Request { rank: self.0.engine.rank, descriptor: hold.descriptor().clone(), extents };
        if let Some(refusal) = refusal {
            driver.submit(scope, request, Operation::refused())?;
            driver.nudge();
            return Err(refusal);
        }
        driver.submit(scope, request, Operation::new(loan.operands, completion))?;
        Ok(hold)
    }
}

fn outputs(reply: Reply) -> Vec<Output> {
    match reply {
        Reply::Outputs(outputs) => outputs,
        _ => unreachable!("an operation on tensors ends in outputs"),
    }
}
