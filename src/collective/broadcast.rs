//! Broadcast down a tree, a window at a time, so that all levels work at once. Little data takes a
//! wide tree, which has few hops. Much data takes a chain, in which nobody sends a byte twice.

use super::Team;
use super::exchange::{Block, Exchange};
use crate::error::Result;

const WINDOW_BYTES: usize = 256 << 10;
const WIDE: usize = 4;

pub(crate) async fn broadcast(mut team: Team<'_>, root: usize, tensors: Block<'_>) -> Result<()> {
    let bytes: usize = tensors.iter().map(|tensor| tensor.len()).sum();
    let width = if bytes <= WINDOW_BYTES { WIDE } else { 1 };
    let size = team.len();
    let place = (team.lineup.me + size - root) % size;
    let participant = |place: usize| (root + place) % size;
    let parent = place.checked_sub(1).map(|place| participant(place / width));
    let children = (place * width + 1..size.min(place * width + 1 + width)).map(participant);
    team.connect(parent.into_iter().chain(children.clone())).await?;

    let mut parts = tensors.into_iter().flat_map(|tensor| tensor.chunks_mut(WINDOW_BYTES));
    let mut arrived = Block::new();
    loop {
        let mut window = Block::new();
        let mut window_bytes = 0;
        while window_bytes < WINDOW_BYTES
            && let Some(part) = parts.next()
        {
            window_bytes += part.len();
            window.push(part);
        }
        let mut exchange = Exchange::default();
        children.clone().for_each(|child| exchange.send(child, &arrived));
        if let Some(parent) = parent {
            exchange.receive(parent, &mut window);
        }
        exchange.run(&mut team).await?;
        if window.is_empty() {
            return Ok(());
        }
        arrived = window;
    }
}
