//! The only thread that enters NCCL. `docs/gpu.md` argues that it cannot deadlock, from three rules:
//!
//! 1. It carries out tasks in the global order, each on all local devices before the next on any.
//! 2. It creates, allocates, loads and frees only after [`drain`](Launcher::drain).
//! 3. It waits only by polling, in [`wait_until`](Launcher::wait_until), so it can always abort.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError};

use super::plan::{Addresses, Round, plan};
use super::staging::FusionBuffer;
use super::{Gpus, Handover, Order, Report, Task};
use crate::backend::{Output, result_shapes};
use crate::buffer::Storage;
use crate::device::nccl::{Comm, Nccl};
use crate::device::{Allocation, Event, Lane};
use crate::error::{Error, Result, error};
use crate::protocol::{Batch, Clique, CliqueId, Kind, Rank};

/// One batch runs while the next waits on the stream. More would only keep later ones from filling.
const IN_FLIGHT: usize = 2;
/// The remains of this many batches, or of batches of this size, are worth a drain of their own.
const DISCARDS: usize = 4096;
const DISCARDED_BYTES: usize = 1 << 30;
const SPIN: Duration = Duration::from_micros(50);

/// A local rank's part in a clique.
struct Seat {
    rank: Rank,
    lane: Rc<Lane>,
    comm: Comm,
}

struct Flight {
    task: u64,
    clique: CliqueId,
    done: Vec<Arc<Event>>,
}

pub(super) struct Launcher {
    nccl: Nccl,
    ranks: Range<Rank>,
    fusion_bytes: usize,
    orders: Receiver<Order>,
    report: Box<dyn Fn(Report) + Send>,
    tasks: VecDeque<(u64, Task)>,
    invitations: BTreeMap<CliqueId, Vec<u8>>,
    flights: VecDeque<Flight>,
    cliques: BTreeMap<CliqueId, Vec<Seat>>,
    /// The results of the batch that is being launched, for each seat and item.
    outputs: Vec<Vec<Vec<Output>>>,
    discarded: Vec<Box<dyn Send>>,
    discarded_bytes: usize,
    /// The clique whose batch has been begun and is not yet all on the streams.
    launching: Option<CliqueId>,
    /// By rank and device.
    lanes: BTreeMap<(Rank, u16), Rc<Lane>>,
}

impl Launcher {
    pub fn new(
        nccl: Nccl,
        ranks: Range<Rank>,
        fusion_bytes: usize,
        orders: Receiver<Order>,
        report: Box<dyn Fn(Report) + Send>,
    ) -> Self {
        let (tasks, invitations, flights, cliques, outputs, discarded, lanes) = Default::default();
        Self {
            nccl,
            ranks,
            fusion_bytes,
            orders,
            report,
            tasks,
            invitations,
            flights,
            cliques,
            outputs,
            discarded,
            discarded_bytes: 0,
            launching: None,
            lanes,
        }
    }

    /// Returns when the engine has hung up and the devices are drained.
    pub fn serve(mut self, gpus: &Gpus) {
        let cause = catch_unwind(AssertUnwindSafe(|| {
            loop {
                if let Err(cause) = self.next_task(gpus) {
                    break cause;
                }
            }
        }));
        (self.report)(Report::Failed(
            cause.unwrap_or_else(|_| error!(System, "its GPU thread panicked")),
        ));
        // Aborting before the job has failed would give the peers a second cause to report.
        while let Ok(order) = self.orders.recv() {
            self.file(order);
        }
        // Those with kernels first: aborting an idle one frees memory, which waits for them.
        let busy = self.flights.iter().map(|flight| flight.clique).chain(self.launching);
        let mut seats: Vec<_> = busy.filter_map(|id| self.cliques.remove(&id)).flatten().collect();
        seats.extend(std::mem::take(&mut self.cliques).into_values().flatten());
        self.nccl.abort(seats.into_iter().map(|seat| seat.comm).collect());
        gpus.is_launching.store(false, SeqCst);
        for end in self.lanes.values().filter_map(|lane| lane.stream.mark().ok()) {
            while end.is_done().is_ok_and(|is_done| !is_done) {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
        // Last, because the engine takes it for the end of this thread's use of CUDA.
        let _report = std::mem::replace(&mut self.report, Box::new(drop));
        drop(self);
    }

    fn next_task(&mut self, gpus: &Gpus) -> Result<()> {
        if self.discarded.len() >= DISCARDS || self.discarded_bytes >= DISCARDED_BYTES {
            self.drain()?;
        }
        self.wait_until(|this| Ok(!this.tasks.is_empty() || this.flights.is_empty()))?;
        if self.flights.is_empty() {
            self.discarded.clear();
            self.discarded_bytes = 0;
        }
        let Some((number, task)) = self.tasks.pop_front() else {
            let order = self.orders.recv().map_err(|_| hung_up())?;
            self.file(order);
            return Ok(());
        };
        match task {
            Task::Run(batch, operations) => return self.launch(number, &batch, &operations, gpus),
            Task::Form(clique, devices) => self.form(clique, &devices)?,
            Task::Dissolve(id) => self.dissolve(id)?,
        }
        (self.report)(Report::Landed(number));
        Ok(())
    }

    fn form(&mut self, clique: Clique, devices: &[u16]) -> Result<()> {
        self.drain()?;
        let (id, mut seats) = (clique.id, Vec::new());
        for (rank, &device) in clique.ranks.iter().zip(devices) {
            if !self.ranks.contains(&rank) {
                continue;
            }
            if !self.lanes.contains_key(&(rank, device)) {
                let lane = Lane::new(device.into(), self.fusion_bytes)?;
                self.lanes.insert((rank, device), Rc::new(lane));
            }
            let lane = self.lanes[&(rank, device)].clone();
            seats.push(Seat { rank, lane, comm: Comm::new(self.nccl) });
        }
        if clique.ranks.position(seats[0].rank) == 0 {
            seats[0].lane.enter()?;
            (self.report)(Report::Invitation(clique.clone(), self.nccl.unique_id()?));
        }
        self.cliques.insert(id, seats);
        self.wait_until(|this| Ok(this.invitations.contains_key(&id)))?;
        let invitation = self.invitations.remove(&id).expect("it has come");
        self.nccl.group(|group| {
            self.cliques[&id].iter().try_for_each(|Seat { rank, lane, comm }| {
                comm.init(
                    group,
                    lane,
                    &invitation,
                    clique.ranks.position(*rank),
                    clique.ranks.len(),
                )
            })
        })?;
        self.wait_until(|this| this.is_ready(id))
    }

    fn dissolve(&mut self, id: CliqueId) -> Result<()> {
        self.drain()?;
        self.nccl.group(|group| {
            self.cliques[&id].iter().try_for_each(|seat| seat.comm.finalize(group))
        })?;
        self.wait_until(|this| this.is_ready(id))?;
        self.cliques.remove(&id).into_iter().flatten().try_for_each(|seat| seat.comm.destroy())
    }

    fn launch(
        &mut self,
        task: u64,
        batch: &Batch,
        operations: &[(Rank, Vec<Arc<Handover>>)],
        gpus: &Gpus,
    ) -> Result<()> {
        let id = batch.clique.as_ref().expect("a device batch has a clique").id;
        let operations_of = |rank: Rank| {
            let own = operations.iter().find(|(contributor, _)| *contributor == rank);
            own.map_or(&[][..], |(_, operations)| operations)
        };
        let allocates = !operations.is_empty()
            && !matches!(batch.items[0].signature().0, Kind::Allreduce(_) | Kind::Broadcast { .. });
        self.wait_until(|this| Ok(this.flights.len() < if allocates { 1 } else { IN_FLIGHT }))?;
        let mut plans = Vec::new();
        for Seat { rank, lane, .. } in &self.cliques[&id] {
            let (outputs, addresses) = allocate(batch, *rank, operations_of(*rank), lane)?;
            self.outputs.push(outputs);
            let buffer =
                FusionBuffer { address: lane.fusion_buffer.address(), bytes: self.fusion_bytes };
            plans.push(plan(batch, *rank, &addresses, buffer));
        }

        // Before the wait, which is the last look at whether the engine has hung up.
        gpus.is_launching.store(true, SeqCst);
        self.launching = Some(id);
        let mut gate = None;
        self.wait_until(|_| {
            gate = gpus.gate.try_lock();
            Ok(gate.is_some())
        })?;
        for Seat { rank, lane, .. } in &self.cliques[&id] {
            operations_of(*rank)
                .iter()
                .try_for_each(|operation| operation.acquire(&lane.stream))?;
        }
        for index in 0..plans[0].len() {
            self.run_round(id, &plans.iter().map(|plan| &plan[index]).collect::<Vec<_>>())?;
        }
        let seats = &self.cliques[&id];
        let done = seats.iter().map(|seat| seat.lane.stream.mark().map(Arc::new));
        let done = done.collect::<Result<Vec<_>>>()?;
        for ((seat, done), outputs) in seats.iter().zip(&done).zip(self.outputs.drain(..)) {
            for (operation, outputs) in operations_of(seat.rank).iter().zip(outputs) {
                operation.release(done.clone(), outputs);
            }
        }
        self.flights.push_back(Flight { task, clique: id, done });
        self.launching = None;
        gpus.is_launching.store(false, SeqCst);
        (self.report)(Report::Launched(task));
        Ok(())
    }

    /// `rounds` has one for each seat.
    #[allow(unsafe_code)]
    fn run_round(&mut self, id: CliqueId, rounds: &[&Round]) -> Result<()> {
        // The reason for each block below: a plan refers to its lane's fusion buffer, to results
        // allocated there, and to inputs that `Gpus::admit` found on that device. The engine keeps
        // inputs and results until this thread has drained, or their owner's stream waits for the lane.
        for (seat, round) in self.cliques[&id].iter().zip(rounds) {
            // SAFETY: see above.
            round.before.iter().try_for_each(|pass| unsafe { seat.lane.launch(pass) })?;
        }
        self.nccl.group(|group| {
            for (Seat { lane, comm, .. }, round) in self.cliques[&id].iter().zip(rounds) {
                // SAFETY: see above.
                round.calls.iter().try_for_each(|call| unsafe { comm.issue(group, lane, call) })?;
            }
            Ok(())
        })?;
        self.wait_until(|this| this.is_ready(id))?;
        for (seat, round) in self.cliques[&id].iter().zip(rounds) {
            // SAFETY: see above.
            round.after.iter().try_for_each(|pass| unsafe { seat.lane.launch(pass) })?;
        }
        Ok(())
    }

    fn is_ready(&self, id: CliqueId) -> Result<bool> {
        self.cliques[&id].iter().try_fold(true, |all, seat| Ok(seat.comm.is_ready()? && all))
    }

    /// Waits until none of our kernels is on any local device.
    fn drain(&mut self) -> Result<()> {
        self.wait_until(|this| Ok(this.flights.is_empty()))
    }

    /// Meanwhile it takes orders and reports landings. It fails once the engine has hung up.
    fn wait_until(&mut self, mut is_over: impl FnMut(&Self) -> Result<bool>) -> Result<()> {
        let (start, mut nap) = (Instant::now(), Duration::ZERO);
        loop {
            loop {
                match self.orders.recv_timeout(std::mem::take(&mut nap)) {
                    Ok(order) => self.file(order),
                    Err(RecvTimeoutError::Timeout) => break,
                    Err(RecvTimeoutError::Disconnected) => return Err(hung_up()),
                }
            }
            self.land()?;
            if is_over(self)? {
                return Ok(());
            }
            match start.elapsed() {
                waited if waited < SPIN => std::thread::yield_now(),
                waited => nap = (waited / 16).min(Duration::from_millis(1)),
            }
        }
    }

    fn land(&mut self) -> Result<()> {
        while let Some(Flight { task, clique, done }) = self.flights.front() {
            let is_done =
                done.iter().try_fold(true, |all, done| Ok::<_, Error>(all && done.is_done()?))?;
            // In this order: a kernel that gives up also ends, and leaves garbage.
            if !(self.is_ready(*clique)? && is_done) {
                break;
            }
            (self.report)(Report::Landed(*task));
            self.flights.pop_front();
        }
        Ok(())
    }

    fn file(&mut self, order: Order) {
        match order {
            Order::Do(number, task) => self.tasks.push_back((number, task)),
            Order::Invitation(id, invitation) => drop(self.invitations.insert(id, invitation)),
            Order::Discard(remains, bytes) => {
                self.discarded.push(remains);
                self.discarded_bytes += bytes;
            }
        }
    }
}

/// The results of each operation that has any, and the addresses of all tensors.
fn allocate(
    batch: &Batch,
    rank: Rank,
    operations: &[Arc<Handover>],
    lane: &Lane,
) -> Result<(Vec<Vec<Output>>, Vec<Addresses>)> {
    let (mut all, mut addresses) = (Vec::new(), Vec::new());
    for (item, operation) in batch.items.iter().zip(operations) {
        let first = addresses.len();
        addresses.extend(operation.inputs.iter().map(|&input| Addresses { input, output: 0 }));
        let mut outputs = Vec::new();
        for ((shape, counts), at) in result_shapes(batch, item, rank).zip(&mut addresses[first..]) {
            let bytes = shape.iter().product::<usize>() * item.signature().1.size();
            let memory = Allocation::new(&lane.stream, bytes).map_err(|why| {
                error!(
                    Device,
                    "{}: no memory for a result of shape {shape:?}: {why}", item.descriptor
                )
            })?;
            at.output = memory.address();
            outputs.push(Output { storage: Storage::Device(memory), shape, counts });
        }
        all.push(outputs);
    }
    Ok((all, addresses))
}

fn hung_up() -> Error {
    error!(Closed, "the engine has ended")
}
