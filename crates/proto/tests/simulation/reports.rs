//! Answers to a query that no correct member gives.

use std::time::Duration;

use ringfuse_proto::{
    CoordinatorReport, Message, Purpose, QueryId, RankReport, RankSet, Report, Usage,
    WaitingOperation,
};

use super::cluster::{Cluster, State};
use super::sum;

#[test]
fn an_impossible_report_fails_the_job_and_reaches_nobody() {
    let of_rank = |report| Report { ranks: vec![report], coordinator: None };
    let of_coordinator = |report| Report { ranks: Vec::new(), coordinator: Some(report) };
    let usage = |late, time| Usage { waited_for: vec![(late, time)], ..Usage::default() };
    let open = |waiting, missing| {
        let [waiting, missing] = [waiting, missing].map(RankSet::single);
        let (key, title) = (sum("x", 1).key.clone(), String::new());
        let [waited, stalled] = [Duration::ZERO; 2];
        let open = vec![WaitingOperation { key, title, waiting, missing, waited, stalled }];
        of_coordinator(CoordinatorReport { open, open_count: 1, ..Default::default() })
    };
    let reports = [
        of_rank(RankReport { rank: 2, ..Default::default() }),
        of_rank(RankReport { recent: usage(2, Duration::ZERO), ..Default::default() }),
        of_rank(RankReport { total: usage(1, Duration::MAX), ..Default::default() }),
        of_rank(RankReport { step: Some(Duration::MAX), ..Default::default() }),
        of_rank(RankReport { submitted: vec!["barrier".into()], ..Default::default() }),
        of_coordinator(CoordinatorReport { exited: RankSet::single(2), ..Default::default() }),
        open(0, 2),
        open(2, 0),
    ];
    for report in reports {
        let mut cluster = Cluster::of(2);
        let number =
            cluster.nodes[1].ask(RankSet::default(), Purpose::Status { wants_stacks: false });
        let answer = Message::Answer(QueryId { origin: 1, number }, report.into());
        cluster.nodes[1].handle_message(0, answer, cluster.now);
        cluster.settle();
        assert_eq!(cluster.answers, []);
        let State::Ended(Err(cause)) = &cluster.states[1] else { panic!("the job goes on") };
        assert!(cause.message.starts_with("rank 0 (node-0, pid 100) sent a bad message"));
    }
}
