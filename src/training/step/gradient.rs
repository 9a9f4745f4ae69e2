//! What a rank knows about one parameter's gradient.
//!
//! A gradient is *local* if it holds something that the other ranks have not seen, and *reduced* once
//! all ranks have got the same value for it. This state belongs to the parameter and not to an
//! optimizer. So a gradient is reduced once, however many optimizers have its parameter.

use super::tensors::{GradientId, Layout, Receipt, Tensors, View};

pub(super) struct Gradient {
    id: GradientId,
    /// Whether the program has dropped the parameter.
    pub is_gone: bool,
    /// Whether autograd has added to the gradient since it was last sent.
    pub is_pending: bool,
    /// How many reductions have gone into the gradient since it was last cleared or applied.
    pub reductions: u64,
    /// Whether a status round since then has made the gradient reduced, or has found it so.
    pub is_in_step: bool,
    /// Whether the front has noted the version of a reduced tensor.
    has_version: bool,
    /// Whether the tensor was still the one of the last step when the present backward pass began.
    is_as_applied: bool,
    /// Whether the front has noted the version of a local tensor, which waits for more backward passes.
    has_local_version: bool,
    /// Whether the program has changed that tensor. One process would have changed the ranks' mean, and
    /// no reduction can make up for that.
    pub is_changed_early: bool,
    /// See [`Tensors::scale`].
    share: f64,
    has_excess: bool,
    pub flight: Option<Flight>,
    /// Whether one backward pass has ever added to the gradient twice, as it does for a layer in two
    /// checkpointed segments. It is then not sent early, since the program's hooks must see the sum.
    pub comes_in_parts: bool,
}

/// The time in which a gradient's tensor is with the engine, and nothing else may touch it.
pub(super) struct Flight {
    pub layout: Layout,
    /// Whether the program has cleared the gradient.
    pub is_discarded: bool,
    /// Whether the machine has taken the tensor off its parameter.
    is_taken_off: bool,
}

impl Gradient {
    pub fn new(id: GradientId) -> Self {
        Self {
            id,
            is_gone: false,
            is_pending: false,
            reductions: 0,
            is_in_step: false,
            has_version: false,
            is_as_applied: false,
            has_local_version: false,
            is_changed_early: false,
            share: 1.0,
            has_excess: false,
            flight: None,
            comes_in_parts: false,
        }
    }

    /// Whether the tensor is no longer the one that was reduced or applied.
    pub fn is_changed(&self, view: View) -> bool {
        !self.has_version || view.is_changed
    }

    /// A change before the step, such as clipping, works on the reduced gradient. After the step, a
    /// change starts a new gradient.
    fn is_reduced(&self, view: View) -> bool {
        !self.is_pending && (self.is_in_step || !self.is_changed(view))
    }

    /// The layout of a gradient that is not in flight. `None` unless the gradient is local.
    pub fn local_layout<T: Tensors>(
        &self,
        view: View,
        tensors: &mut T,
    ) -> Result<Option<Layout>, T::Error> {
        let is_local = self.is_pending || !(self.is_reduced(view) || tensors.is_frozen(self.id)?);
        Ok(is_local.then_some(view.layout))
    }

    /// Autograd may also say this for a gradient that it then returns and does not add. So this must
    /// leave the gradient's value alone.
    pub fn before_accumulation<T: Tensors>(
        &mut self,
        view: Option<View>,
        tensors: &mut T,
    ) -> Result<(), T::Error> {
        if std::mem::take(&mut self.has_excess) {
            tensors.note_excess(self.id, None)?;
        }
        self.check_if_discarded(view);
        match (&mut self.flight, view) {
            (Some(flight), _) => {
                flight.is_taken_off = true;
                self.comes_in_parts = true;
                tensors.take_off(self.id, false)?;
            }
            (None, None) => self.forget(),
            (None, Some(view)) => {
                if self.share != 1.0 && self.is_reduced(view) {
                    tensors.note_excess(self.id, Some(1.0 - self.share))?;
                    self.has_excess = true;
                }
            }
        }
        Ok(())
    }

    pub fn after_accumulation<T: Tensors>(&mut self, tensors: &mut T) -> Result<(), T::Error> {
        self.is_pending = true;
        if std::mem::take(&mut self.has_excess) {
            tensors.subtract_excess(self.id)?;
        }
        Ok(())
    }

    /// Says that a status round has found nothing to send, as for a gradient of the last step.
    pub fn keep<T: Tensors>(&mut self, tensors: &mut T) -> Result<(), T::Error> {
        if !self.is_in_step && self.has_version {
            self.is_in_step = tensors.look(self.id)?.is_some_and(|view| !view.is_changed);
        }
        Ok(())
    }

    /// Prepares the gradient for one more reduction, to which only other ranks may add.
    pub fn make_local<T: Tensors>(&mut self, tensors: &mut T) -> Result<(), T::Error> {
        let Some(view) = tensors.look(self.id)? else {
            self.forget();
            return Ok(());
        };
        if self.share != 1.0 && self.is_reduced(view) {
            tensors.scale(self.id, self.share)?;
        }
        self.is_pending = true;
        Ok(())
    }

    pub fn begin_flight(&mut self, layout: Layout) {
        self.flight = Some(Flight { layout, is_discarded: false, is_taken_off: false });
        self.is_pending = false;
        self.has_local_version = false;
    }

    /// After a backward pass has failed, the program may clear a gradient that is in flight.
    pub fn check_if_discarded(&mut self, view: Option<View>) {
        let Some(flight) = &mut self.flight else { return };
        let is_cleared = view.is_none() && (self.is_pending || !flight.is_taken_off);
        if is_cleared || self.is_gone {
            flight.is_discarded = true;
            self.is_pending = false;
        }
    }

    /// `share` is `None` if the reduction has failed, which leaves the gradient local.
    pub fn end_flight(&mut self, share: Option<f64>) -> Receipt {
        self.is_changed_early = false;
        if self.flight.take().is_none_or(|flight| flight.is_discarded) {
            return Receipt::Discard;
        }
        self.is_pending |= share.is_none();
        self.share = share.unwrap_or(1.0);
        self.reductions += 1;
        self.is_in_step = true;
        Receipt::Keep { share: self.share }
    }

    pub fn note_version<T: Tensors>(&mut self, tensors: &mut T) -> Result<(), T::Error> {
        tensors.note_version(self.id)?;
        self.has_version = true;
        Ok(())
    }

    pub fn look_for_changes<T: Tensors>(&mut self, tensors: &mut T) -> Result<(), T::Error> {
        if self.has_local_version && tensors.look(self.id)?.is_some_and(|view| view.is_changed) {
            // A program may clear its gradients without telling the optimizer.
            self.is_changed_early = !tensors.is_zero(self.id)?;
        }
        // With a share of 1 it does no harm to take a reduced gradient for a local one.
        let matters = self.share != 1.0 && self.has_version && !self.is_in_step && !self.is_pending;
        self.is_as_applied = matters && tensors.look(self.id)?.is_some_and(|view| !view.is_changed);
        Ok(())
    }

    /// Says that a backward pass has reached the gradient's optimizer.
    pub fn begin_pass(&mut self) {
        self.is_in_step |= std::mem::take(&mut self.is_as_applied);
    }

    /// Says that a backward pass has added to the gradient, and has not sent it.
    pub fn keep_local(&mut self) {
        self.has_local_version |= self.flight.is_none();
    }

    pub fn note_local_version<T: Tensors>(&mut self, tensors: &mut T) -> Result<(), T::Error> {
        if self.has_local_version { tensors.note_version(self.id) } else { Ok(()) }
    }

    /// Says that an optimizer has stepped with the gradient, and may have changed it in doing so.
    pub fn mark_applied<T: Tensors>(&mut self, tensors: &mut T) -> Result<(), T::Error> {
        self.start_step();
        if self.has_version { self.note_version(tensors) } else { Ok(()) }
    }

    /// Says that an optimizer is about to zero the gradient.
    pub fn clear<T: Tensors>(&mut self, tensors: &mut T) -> Result<(), T::Error> {
        self.forget();
        if let Some(flight) = &mut self.flight {
            flight.is_discarded = true;
            tensors.take_off(self.id, true)?;
        }
        Ok(())
    }

    pub fn start_step(&mut self) {
        self.reductions = 0;
        self.is_in_step = false;
        self.is_as_applied = false;
        self.has_local_version = false;
        self.is_changed_early = false;
    }

    pub fn forget(&mut self) {
        self.is_pending = false;
        self.has_version = false;
        self.start_step();
    }
}
