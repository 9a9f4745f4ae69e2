//! Allreduce over several hosts, of which at least one has several participants.
//!
//! Each tensor has a share for each pair of a rail and a host. The shares of a rail pass through
//! three phases, one [`Window`] at a time:
//!
//! 1. On each host, the rail's participant receives the values of the whole host. It reduces them,
//!    in rank order, into a staging buffer, its *stage*.
//! 2. The participants of the rail allreduce their stages between the hosts.
//! 3. Each participant of the rail sends its stage to all other ranks of its host.
//!
//! Three windows are under way at once, one in each phase, so the network stays busy while the
//! hosts work.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use kernels::Operand;
use proto::Rank;
use smallvec::SmallVec;

use super::few_hops;
use super::partition::{Cursor, Partition, Shares, Tensor};
use super::window::Window;
use super::within_host::DEFAULT_CAPACITY;
use crate::collective::context::{Context, aligned, check_slot};
use crate::error::Result;
use crate::transport::{ShmLink, Step, drive};

/// A window has a chunk of this size for each host. With many hosts the chunks shrink, down to
/// `MIN_CHUNK_BYTES`, to keep the window within `WINDOW_BYTES`. On long links all three grow.
const CHUNK_BYTES: usize = 512 << 10;
const MIN_CHUNK_BYTES: usize = 4 << 10;
const WINDOW_BYTES: usize = 4 << 20;

/// The state of the two phases that run within this host.
struct Local<'a, 'data> {
    partition: Partition<'a, 'data>,
    /// The local index of each other participant of this host, and the link to it. A participant
    /// whose local index is below the number of rails is on the rail with that number.
    peers: Vec<(usize, ShmLink)>,
    /// The rank of each participant of this host, by its local index.
    ranks: &'a [Rank],
    /// The local index of this participant.
    me: usize,
    /// The size of a slot.
    capacity: usize,
}

pub(super) async fn run(context: Context<'_>, tensors: &mut [Tensor<'_>]) -> Result<()> {
    let factor = context.pipeline_factor().div_ceil(2);
    let Context { mesh, topology, scratch, stages } = context;
    let hosts = topology.hosts.len();
    let me = topology.local_index();
    let chunk_bytes = factor * (WINDOW_BYTES / hosts).clamp(MIN_CHUNK_BYTES, CHUNK_BYTES);
    let mut cursors: Vec<_> = (0..topology.rails * hosts).map(Cursor::start).collect();
    let neighbours = &topology.ranks[topology.local()];
    let others = neighbours.iter().enumerate().filter(|(other, _)| *other != me);
    let peers: Vec<_> = others.map(|(other, &rank)| (other, mesh.take_shm_link(rank))).collect();
    let mut local = Local {
        partition: Partition { tensors, shares: Shares::Even { owners: cursors.len() } },
        capacity: peers.first().map_or(DEFAULT_CAPACITY, |(_, link)| link.capacity()),
        peers,
        ranks: neighbours,
        me,
    };

    // For each of the three phases, the window of each rail that is in that phase.
    let mut phases: VecDeque<Vec<Window>> = [Vec::new(), Vec::new(), Vec::new()].into();
    loop {
        let take = |cursors| Window::take(&local.partition, cursors, chunk_bytes);
        phases.pop_back();
        phases.push_front(cursors.chunks_mut(hosts).map(take).collect());
        if phases.iter().flatten().all(|window| window.len == 0) {
            break;
        }
        stages.rotate_right(1);
        let own = |phase: usize| phases[phase].get(me).filter(|window| window.len > 0);
        let [reducing, travelling, finished] = &mut *stages;
        let stage = |stage, phase| aligned(stage, own(phase).map_or(0, |window| window.len));

        let staged =
            own(1).map(|window| (window, window.staged(&local.partition, stage(travelling, 1))));
        let between_hosts = async {
            let Some(((window, mut tensors), topology)) = staged.zip(topology.rail.as_deref())
            else {
                return Ok(());
            };
            let context = Context { mesh, topology, scratch, stages: &mut Default::default() };
            let shares = Shares::Tensors { bounds: &window.bounds };
            few_hops::run_or_use_ring(context, Partition { tensors: &mut tensors, shares }).await
        };
        let within_host = async {
            local.reduce(&phases[0], stage(reducing, 0)).await?;
            local.distribute(&phases[2], stage(finished, 2)).await
        };
        try_join(between_hosts, within_host).await?;
    }
    local.peers.into_iter().for_each(|(other, link)| mesh.return_shm_link(neighbours[other], link));
    Ok(())
}

impl Local<'_, '_> {
    /// The first phase. It sends this rank's values of each rail's window to the rail's participant
    /// on this host. If this rank is on a rail, it reduces what it receives into `stage`.
    async fn reduce(&mut self, windows: &[Window], stage: &mut [u8]) -> Result<()> {
        let mut sent = vec![0; windows.len()];
        let mut reduced = 0;
        drive(|| {
            let mut done = true;
            let mut moved = false;
            for (rail, link) in self.peers.iter_mut().filter(|(rail, _)| *rail < windows.len()) {
                let slot = windows[*rail].slot(sent[*rail], self.capacity);
                if !slot.is_empty() && link.has_room() {
                    link.send(slot.len(), false, |wire| {
                        for piece in windows[*rail].pieces_in(slot.clone()) {
                            let wire = &mut wire[piece.bytes.clone()];
                            self.partition.tensors[piece.tensor].encode(&piece, wire);
                        }
                    });
                    sent[*rail] = slot.end;
                    moved = true;
                }
                done &= sent[*rail] == windows[*rail].len;
            }
            if reduced < stage.len() && self.peers.iter_mut().all(|(_, link)| link.peek().is_some())
            {
                let slot = windows[self.me].slot(reduced, self.capacity);
                for (other, link) in &mut self.peers {
                    let theirs = link.peek().expect("every peer's slot is here");
                    check_slot(theirs, slot.len(), self.ranks[*other])?;
                }
                self.reduce_slot(&windows[self.me], slot.clone(), &mut stage[slot.clone()]);
                reduced = slot.end;
                moved = true;
            }
            Ok(Step::new(done && reduced == stage.len(), moved))
        })
        .await
    }

    /// Reduces the slot that each peer has sent, and this rank's own values, into `wire`.
    fn reduce_slot(&mut self, window: &Window, slot: std::ops::Range<usize>, wire: &mut [u8]) {
        for piece in window.pieces_in(slot) {
            let tensor = &self.partition.tensors[piece.tensor];
            let bytes = piece.bytes.clone();
            tensor.encode(&piece, &mut wire[bytes.clone()]);
            let theirs = self.peers.iter_mut().map(|(_, link)| {
                Operand::Read(&link.peek().expect("every peer's slot is here")[bytes.clone()])
            });
            let mut operands: SmallVec<[_; 8]> = theirs.collect();
            operands.insert(self.me, Operand::Update(&mut wire[bytes]));
            tensor.reduction.reduce_host(&mut operands);
        }
        self.peers.iter_mut().for_each(|(_, link)| link.finish(false));
    }

    /// The third phase. It sends `stage` to all other ranks of this host, and stores the results of
    /// every rail's window in the tensors.
    async fn distribute(&mut self, windows: &[Window], stage: &[u8]) -> Result<()> {
        let Self { partition, peers, ranks, me, capacity } = self;
        let mut sent = vec![0; peers.len()];
        let mut stored = vec![0; windows.len()];
        drive(|| {
            let mut done = true;
            let mut moved = false;
            // Stores the next slot of the rail's window. Returns false if the whole window has
            // been stored already, or if the slot has not arrived.
            let mut store = |rail: usize, wire: Option<&[u8]>| -> Result<bool> {
                let slot = windows[rail].slot(stored[rail], *capacity);
                let Some(wire) = wire.filter(|_| !slot.is_empty()) else { return Ok(false) };
                let wire = if rail == *me { &wire[slot.clone()] } else { wire };
                check_slot(wire, slot.len(), ranks[rail])?;
                for piece in windows[rail].pieces_in(slot.clone()) {
                    partition.tensors[piece.tensor].decode(&piece, &wire[piece.bytes.clone()]);
                }
                stored[rail] = slot.end;
                Ok(true)
            };
            for ((rail, link), sent) in peers.iter_mut().zip(&mut sent) {
                let len = (stage.len() - *sent).min(*capacity);
                if len > 0 && link.has_room() {
                    link.send(len, false, |wire| wire.copy_from_slice(&stage[*sent..][..len]));
                    *sent += len;
                    moved = true;
                }
                done &= *sent == stage.len();
                if *rail < windows.len() && store(*rail, link.peek().as_deref())? {
                    link.finish(false);
                    moved = true;
                }
            }
            moved |= *me < windows.len() && store(*me, Some(stage))?;
            done &= windows.iter().zip(&stored).all(|(window, &stored)| stored == window.len);
            Ok(Step::new(done, moved))
        })
        .await
    }
}

/// Runs two futures side by side, until both have ended or one has failed.
async fn try_join(
    first: impl Future<Output = Result<()>>,
    second: impl Future<Output = Result<()>>,
) -> Result<()> {
    let mut first = pin!(first);
    let mut second = pin!(second);
    let mut ended = [false; 2];
    poll_fn(|context| {
        ended[0] = ended[0] || first.as_mut().poll(context)?.is_ready();
        ended[1] = ended[1] || second.as_mut().poll(context)?.is_ready();
        if ended == [true; 2] { Poll::Ready(Ok(())) } else { Poll::Pending }
    })
    .await
}
