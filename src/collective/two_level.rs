//! Allreduce over hosts that have several participants.
//!
//! Each tensor has a share for each rail and host. A rail's shares pass through three phases, a
//! [`Window`] at a time. Its participant on each host *collects* that host's values and folds them,
//! in rank order, into its *stage*. The rail then reduces its stages between the hosts. Last, each
//! stage is *spread* over its host. Three windows are under way at once, one in each phase, so the
//! network is busy while the hosts work.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use smallvec::SmallVec;

use super::partition::{Cursor, Partition, Shares, Tensor};
use super::window::Window;
use super::{Team, aligned, between_hosts};
use crate::error::Result;
use crate::reduce::Operand;
use crate::transport::{ShmLink, Step, drive};

/// A window has this much for each host, as long as that keeps it within `WINDOW_BYTES`.
const CHUNK_BYTES: usize = 512 << 10;
const LEAST_CHUNK_BYTES: usize = 4 << 10;
const WINDOW_BYTES: usize = 4 << 20;
/// The slot size for a rank that has its host to itself.
const LONE_CAPACITY: usize = 64 << 10;

/// This participant among those of its host.
struct Local<'a, 'data> {
    partition: Partition<'a, 'data>,
    /// To the others, each with its place.
    peers: Vec<(usize, ShmLink)>,
    place: usize,
    capacity: usize,
}

pub(super) async fn run(team: Team<'_>, tensors: &mut [Tensor<'_>]) -> Result<()> {
    let Team { mesh, lineup, scratch, stages } = team;
    let (hosts, place) = (lineup.hosts.len(), lineup.place());
    let chunk_bytes = (WINDOW_BYTES / hosts).clamp(LEAST_CHUNK_BYTES, CHUNK_BYTES);
    let mut cursors: Vec<_> = (0..lineup.rails * hosts).map(Cursor::start).collect();
    let neighbours = &lineup.ranks[lineup.local()];
    let others = neighbours.iter().enumerate().filter(|(other, _)| *other != place);
    let peers: Vec<_> = others.map(|(other, &rank)| (other, mesh.take_shm_link(rank))).collect();
    let mut local = Local {
        partition: Partition { tensors, shares: Shares::Even { owners: cursors.len() } },
        capacity: peers.first().map_or(LONE_CAPACITY, |(_, link)| link.capacity()),
        peers,
        place,
    };

    // Each rail's window, for the three phases: the newest first.
    let mut phases: VecDeque<Vec<Window>> = [Vec::new(), Vec::new(), Vec::new()].into();
    loop {
        let take = |cursors| Window::take(&local.partition, cursors, chunk_bytes);
        phases.pop_back();
        phases.push_front(cursors.chunks_mut(hosts).map(take).collect());
        if phases.iter().flatten().all(|window| window.len == 0) {
            break;
        }
        stages.rotate_right(1);
        let own = |phase: usize| phases[phase].get(place).filter(|window| window.len > 0);
        let [collected, travelling, finished] = &mut *stages;
        let stage = |stage, phase| aligned(stage, own(phase).map_or(0, |window| window.len));

        let staged =
            own(1).map(|window| (window, window.staged(&local.partition, stage(travelling, 1))));
        let far = async {
            let Some(((window, mut tensors), lineup)) = staged.zip(lineup.rail.as_deref()) else {
                return Ok(());
            };
            let team = Team { mesh, lineup, scratch, stages: &mut Default::default() };
            let shares = Shares::Runs(&window.bounds);
            between_hosts(team, Partition { tensors: &mut tensors, shares }).await
        };
        let near = async {
            local.collect(&phases[0], stage(collected, 0)).await?;
            local.spread(&phases[2], stage(finished, 2)).await
        };
        both(far, near).await?;
    }
    local.peers.into_iter().for_each(|(other, link)| mesh.return_shm_link(neighbours[other], link));
    Ok(())
}

impl Local<'_, '_> {
    async fn collect(&mut self, windows: &[Window], stage: &mut [u8]) -> Result<()> {
        let (mut sent, mut folded) = (vec![0; windows.len()], 0);
        drive(|| {
            let (mut done, mut moved) = (true, false);
            for (rail, link) in self.peers.iter_mut().filter(|(rail, _)| *rail < windows.len()) {
                let slot = windows[*rail].slot(sent[*rail], self.capacity);
                if !slot.is_empty() && link.has_room() {
                    link.send(slot.len(), false, |wire| {
                        for part in windows[*rail].parts(slot.clone()) {
                            let tensor = &self.partition.tensors[part.tensor];
                            tensor.reduction.encode(tensor.input(&part), &mut wire[part.bytes]);
                        }
                    });
                    (sent[*rail], moved) = (slot.end, true);
                }
                done &= sent[*rail] == windows[*rail].len;
            }
            if folded < stage.len() && self.peers.iter_mut().all(|(_, link)| link.peek().is_some())
            {
                let slot = windows[self.place].slot(folded, self.capacity);
                self.fold(&windows[self.place], slot.clone(), &mut stage[slot.clone()]);
                (folded, moved) = (slot.end, true);
            }
            Ok(Step::new(done && folded == stage.len(), moved))
        })
        .await
    }

    fn fold(&mut self, window: &Window, slot: std::ops::Range<usize>, wire: &mut [u8]) {
        for part in window.parts(slot) {
            let (tensor, own) =
                (&self.partition.tensors[part.tensor], &mut wire[part.bytes.clone()]);
            tensor.reduction.encode(tensor.input(&part), own);
            let theirs = self.peers.iter_mut().map(|(_, link)| {
                Operand::Read(&link.peek().expect("every peer's slot is here")[part.bytes.clone()])
            });
            let mut operands: SmallVec<[_; 8]> = theirs.collect();
            operands.insert(self.place, Operand::Update(own));
            tensor.reduction.fold_host(&mut operands);
        }
        self.peers.iter_mut().for_each(|(_, link)| link.finish(false));
    }

    async fn spread(&mut self, windows: &[Window], stage: &[u8]) -> Result<()> {
        let Self { partition, peers, place, capacity } = self;
        let (mut sent, mut stored) = (vec![0; peers.len()], vec![0; windows.len()]);
        drive(|| {
            let (mut done, mut moved) = (true, false);
            // Decodes the rail's next slot, if it is due and has come.
            let mut store = |rail: usize, wire: Option<&[u8]>| {
                let slot = windows[rail].slot(stored[rail], *capacity);
                let wire = wire.filter(|_| !slot.is_empty())?;
                let wire = if rail == *place { &wire[slot.clone()] } else { wire };
                for part in windows[rail].parts(slot.clone()) {
                    let tensor = &mut partition.tensors[part.tensor];
                    let reduction = tensor.reduction;
                    reduction.decode(&wire[part.bytes.clone()], tensor.output(&part));
                }
                stored[rail] = slot.end;
                Some(())
            };
            for ((rail, link), sent) in peers.iter_mut().zip(&mut sent) {
                let len = (stage.len() - *sent).min(*capacity);
                if len > 0 && link.has_room() {
                    link.send(len, false, |wire| wire.copy_from_slice(&stage[*sent..][..len]));
                    (*sent, moved) = (*sent + len, true);
                }
                done &= *sent == stage.len();
                if *rail < windows.len() && store(*rail, link.peek().as_deref()).is_some() {
                    link.finish(false);
                    moved = true;
                }
            }
            moved |= *place < windows.len() && store(*place, Some(stage)).is_some();
            done &= windows.iter().zip(&stored).all(|(window, &stored)| stored == window.len);
            Ok(Step::new(done, moved))
        })
        .await
    }
}

/// Runs two futures side by side, until both have ended or one has failed.
async fn both(
    first: impl Future<Output = Result<()>>,
    second: impl Future<Output = Result<()>>,
) -> Result<()> {
    let (mut first, mut second, mut ended) = (pin!(first), pin!(second), [false; 2]);
    poll_fn(|context| {
        ended[0] = ended[0] || first.as_mut().poll(context)?.is_ready();
        ended[1] = ended[1] || second.as_mut().poll(context)?.is_ready();
        if ended == [true; 2] { Poll::Ready(Ok(())) } else { Poll::Pending }
    })
    .await
}
