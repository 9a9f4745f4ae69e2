//! Sets of ranks and frames, against simple models and random bytes.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;

use super::sum;
use crate::protocol::{Decoder, Encoder, Message, RankSet, Request};

proptest! {
    #[test]
    fn rank_sets_behave_as_sets(a in vec(0..40_usize, 0..40), b in vec(0..40_usize, 0..40)) {
        let [x, y] = [&a, &b].map(|ranks| ranks.iter().copied().collect::<RankSet>());
        let [a, b] = [a, b].map(BTreeSet::from_iter);
        prop_assert!(x.iter().eq(a.iter().copied()));
        prop_assert_eq!(x.difference(&y), a.difference(&b).copied().collect());
        prop_assert_eq!(x.intersection(&y), a.intersection(&b).copied().collect());
        prop_assert_eq!((x.len(), x.intersects(&y)), (a.len(), !a.is_disjoint(&b)));
        let mut union = x.clone();
        union.add(&y);
        prop_assert_eq!(union, a.union(&b).copied().collect());
        prop_assert_eq!(x.includes(&y), a.is_superset(&b));
        for rank in 0..41 {
            prop_assert_eq!((x.contains(rank), x.position(rank)), (a.contains(&rank), a.range(..rank).count()));
        }
    }

    #[test]
    fn a_damaged_frame_is_an_error_or_a_message_and_never_a_panic(damage in vec((0..30_usize, any::<u8>()), 0..4)) {
        let message = Message::Request(Request::new(3, sum("x", 7), [5][..].into(), None));
        let mut frame = Vec::new();
        Encoder::new().encode(message.clone(), &mut frame);
        damage.iter().for_each(|&(at, byte)| frame[at] = byte);
        let decoded = Decoder::default().decode(&mut &frame[..]);
        prop_assert!(!damage.is_empty() || decoded == Ok(Some(message)));
    }
}

#[test]
fn rank_sets_print_as_runs() {
    let show = |ranks: &[usize]| ranks.iter().copied().collect::<RankSet>().to_string();
    assert_eq!([show(&[3]), show(&[7, 4, 6, 5, 0])], ["rank 3", "ranks 0, 4-7"]);
    assert!(show(&(0..100).step_by(2).collect::<Vec<_>>()).ends_with("28, 30 and 34 more"));
}

#[test]
fn an_absurd_length_is_refused_before_anything_is_read() {
    assert!(Decoder::default().decode(&mut &[0xff; 4][..]).unwrap_err().contains("over the limit"));
}
