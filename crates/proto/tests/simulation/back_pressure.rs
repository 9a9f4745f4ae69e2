//! Which batches the coordinator holds back, when process sets have backlogs of their own.

use ringfuse_proto::{Decision, Descriptor, Kind, Name, Rank, ReduceOp, SetId};

use super::cluster::Cluster;
use super::scripted::batches_of;
use super::tensor;

/// A job of 6 ranks on 3 hosts, whose process sets have the numbers 1, 2 and so on.
fn cluster_with(sets: &[&[Rank]]) -> Cluster {
    let mut cluster = Cluster::of(6);
    for ranks in sets {
        let descriptor =
            Descriptor::control(SetId::WORLD, Name::Set(ranks.iter().copied().collect()));
        ranks.iter().for_each(|&rank| cluster.submit(rank, &descriptor, &[]));
        cluster.settle();
    }
    cluster.decided.iter_mut().for_each(Vec::clear);
    cluster
}

/// Makes the names ready one after the other. A rank that `is_stuck` runs none of its batches.
fn submit(cluster: &mut Cluster, set: u64, ranks: &[Rank], names: &str, is_stuck: bool) {
    for name in names.split(' ') {
        let descriptor = tensor(SetId(set), name, Kind::Allreduce(ReduceOp::Sum.into()), &[1]);
        for &rank in ranks {
            let is_batch = |decision: &&Decision| matches!(decision, Decision::Run(_));
            let given = cluster.decided[rank].iter().filter(is_batch).count();
            // The batch that this call may bring counts too, except on member 0, which is asked first.
            cluster.backlogs[rank] = if is_stuck { given + usize::from(rank > 0) } else { 0 };
            cluster.submit(rank, &descriptor, &[]);
        }
        cluster.settle();
    }
}

fn catch_up(cluster: &mut Cluster) {
    cluster.backlogs.fill(0);
    cluster.settle();
}

#[test]
fn batches_fill_up_while_their_own_ranks_are_busy_wherever_those_are() {
    for ranks in [[0, 1], [1, 2], [2, 3], [3, 5]] {
        let mut cluster = cluster_with(&[&ranks]);
        submit(&mut cluster, 1, &ranks, "a b c d e", true);
        assert_eq!(batches_of(&cluster, ranks[1]), ["a", "b"]);
        catch_up(&mut cluster);
        submit(&mut cluster, 1, &ranks, "f g h", false);
        assert_eq!(batches_of(&cluster, ranks[1]), ["a", "b", "cde", "f", "g", "h"]);
    }
}

#[test]
fn the_whole_job_still_fuses_when_rank_0_has_joined() {
    let mut cluster = cluster_with(&[]);
    cluster.submit(0, &Descriptor::control(SetId::WORLD, Name::Join), &[]);
    submit(&mut cluster, 0, &[1, 2, 3, 4, 5], "a b c d e", true);
    catch_up(&mut cluster);
    assert_eq!(batches_of(&cluster, 4), ["a", "b", "cde"]);
}

#[test]
fn disjoint_sets_neither_wait_for_each_other_nor_keep_each_other_from_fusing() {
    let sets: [&[Rank]; 3] = [&[0, 1], &[2, 3], &[4, 5]];
    let mut cluster = cluster_with(&sets);
    let barrier = Descriptor::control(SetId(3), Name::Barrier);
    for name in ["a", "b", "c", "d", "e"] {
        submit(&mut cluster, 1, sets[0], name, true);
        submit(&mut cluster, 2, sets[1], name, true);
        submit(&mut cluster, 3, sets[2], name, false);
        sets[2].iter().for_each(|&rank| cluster.submit(rank, &barrier, &[]));
        cluster.settle();
        assert!(batches_of(&cluster, 5).ends_with(&[name, "barrier"].map(String::from)));
    }
    cluster.backlogs[2] = 0;
    cluster.settle();
    assert_eq!([1, 3].map(|rank| batches_of(&cluster, rank).join(" ")), ["a b", "a b cde"]);
    catch_up(&mut cluster);
    assert_eq!(batches_of(&cluster, 1), ["a", "b", "cde"]);
}

#[test]
fn a_rank_in_two_sets_gets_their_batches_in_the_order_of_the_decisions() {
    let mut cluster = cluster_with(&[&[1, 2], &[2, 3]]);
    submit(&mut cluster, 1, &[1, 2], "a b c", true);
    submit(&mut cluster, 2, &[2, 3], "x", false);
    catch_up(&mut cluster);
    assert_eq!(batches_of(&cluster, 2), ["a", "b", "c", "x"]);
}
