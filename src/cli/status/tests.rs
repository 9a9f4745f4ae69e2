//! Replies that decode but are nonsense.

use std::time::Duration;

use fastrand::Rng;
use proto::{
    Activity, BucketOutline, CoordinatorReport, Key, Member, Name, Outline, RankReport, RankSet,
    Report, SetId, Usage, WaitingOperation,
};

use super::ask::Job;
use super::{json, text};
use crate::telemetry::status::{JobDescription, StatusReply};

const TIME: Duration = Duration::from_secs(9);

/// The replies of a job on two hosts, in which rank 0 waits for rank 2 and rank 3 is silent.
fn replies() -> Vec<StatusReply> {
    let member = |(rank, host)| Member {
        ranks: rank..rank + 1,
        host,
        leader: host,
        hostname: "a".into(),
        pid: 1,
    };
    let members = [0, 0, 2, 2].into_iter().enumerate().map(member).collect();
    let usage = Usage { period: TIME, waited_for: vec![(2, TIME / 2)], ..Usage::default() };
    let of_rank = |(rank, activity)| RankReport {
        rank,
        activity,
        done: vec!["a".into()],
        submitted: vec!["b".into()],
        open: 1,
        idle: TIME,
        step: Some(TIME / 9),
        total: usage.clone(),
        recent: usage.clone(),
        line: Some("c".into()),
        stacks: Some("d".into()),
    };
    let activities = [Activity::Waiting, Activity::Joined, Activity::Computing];
    let ranks = activities.into_iter().enumerate().map(of_rank).collect();
    let set = SetId::WORLD;
    let open = vec![WaitingOperation {
        key: Key { set, name: Name::Unnamed },
        title: "b".into(),
        waiting: RankSet::single(0),
        missing: RankSet::single(2),
        waited: TIME,
        stalled: TIME,
    }];
    let buckets = vec![BucketOutline { calls: 2, bytes: 8 }];
    let plans = vec![Outline { set, first: "a".into(), buckets }];
    let coordinator = Some(CoordinatorReport { open, open_count: 1, plans, ..Default::default() });
    vec![
        StatusReply::Job(JobDescription { command: "e".into(), age: TIME, members }),
        StatusReply::Report(Report { ranks, coordinator }.into()),
    ]
}

/// Returns whether the replies are taken.
fn show(replies: Vec<StatusReply>) -> bool {
    let mut job = Job::default();
    job.local_members = [(0, None), (1, None)].into();
    let is_taken = replies.into_iter().all(|reply| job.add(reply).is_ok());
    let jobs = [job];
    drop((text::of_job(&jobs[0]), text::list(&jobs), json::of_jobs(&jobs)));
    is_taken
}

#[test]
fn damaged_replies_are_refused_or_shown() {
    assert!(show(replies()));
    let is_taken = |&seed: &u64| show(damage::value(&replies(), &mut Rng::with_seed(seed)));
    let (taken, refused): (Vec<_>, Vec<_>) = damage::seeds(2000).partition(is_taken);
    assert!(taken.len() > 200 && refused.len() > 200);
}
