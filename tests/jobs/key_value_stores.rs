//! Jobs that start through a key-value store of the program's, as those of PyTorch do.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ringfuse::erased::{KeyValueStore, PreparedJob, StoreGroup};
use ringfuse::{Config, Error, ErrorKind, Result};
use support::hosts::Hosts;
use support::{DEADLINE, assert_mentions, within_deadline};

const SHORT: Duration = Duration::from_millis(50);

#[derive(Clone, Default)]
struct Store(Arc<Mutex<HashMap<String, Vec<u8>>>>);

impl KeyValueStore for Store {
    type Error = Error;

    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.lock().unwrap().insert(key.to_owned(), value.to_vec());
        Ok(())
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.0.lock().unwrap().get(key).cloned())
    }
}

fn group(rank: usize, size: usize, timeout: Duration) -> StoreGroup {
    StoreGroup { rank, size, has_all_ranks: true, timeout: Some(timeout) }
}

/// Starts and ends a job. Returns the host of each rank.
fn start(store: &Store, config: &Config, group: StoreGroup) -> Result<Vec<usize>> {
    let comm = PreparedJob::through_store(config, store, group)?.connect(config)?;
    Ok((0..comm.size()).filter_map(|rank| comm.host_of(rank)).collect())
}

/// Runs `body` as each rank, and returns the results in rank order.
fn on_ranks<T: Send + 'static>(
    size: usize,
    body: impl Fn(usize) -> T + Send + Sync + 'static,
) -> Vec<T> {
    within_deadline(move || {
        let body = &body;
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..size).map(|rank| scope.spawn(move || body(rank))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    })
}

#[test]
fn a_start_takes_nothing_from_earlier_attempts_and_jobs_in_the_same_store() {
    let store = Store::default();
    for _ in 0..2 {
        for (rank, expected) in [(0, "ranks [1, 2] of 3"), (1, "ranks [0] of 3"), (0, "[1, 2]")] {
            let error = start(&store, &Config::new(), group(rank, 3, SHORT)).unwrap_err();
            assert_mentions(error, &[expected, "within 0.05 s"]);
        }
        let store = store.clone();
        let job = move |rank| start(&store, &Config::new(), group(rank, 3, DEADLINE));
        assert_eq!(on_ranks(3, job), vec![Ok(vec![0, 0, 0]); 3]);
    }
}

/// Rank 1's view of a store in which rank 0 has answered every nonce, and has then fallen silent.
struct Answered(Store);

impl KeyValueStore for Answered {
    type Error = Error;

    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.set(key, value)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        if key.contains("answer to") { Ok(Some(b"prefix".to_vec())) } else { self.0.get(key) }
    }
}

#[test]
fn a_rank_that_waits_for_rank_0_names_the_ranks_that_rank_0_waits_for() {
    for (size, expected) in [(4, "ranks [2, 3] of 4"), (2, "ranks [0] of 2")] {
        let error = within_deadline(move || {
            let store = Answered(Store::default());
            PreparedJob::through_store(&Config::new(), &store, group(1, size, SHORT)).err()
        });
        assert_mentions(error.unwrap(), &[expected]);
    }
}

#[test]
fn ranks_on_two_hosts_start_again_and_again() {
    let Some(hosts) = Hosts::new(2) else { return };
    let store = Store::default();
    let results = on_ranks(3, move |rank| {
        hosts.enter(rank % 2);
        let configs = [Config::new(), Config::new().secret("the user's own secret"), Config::new()];
        configs.map(|config| start(&store, &config, group(rank, 3, DEADLINE)).unwrap())
    });
    assert_eq!(results, vec![[[0, 1, 0]; 3]; 3]);
}

/// A copy of a store that ignores all writes, except that it answers a nonce as rank 0 has done.
struct Snapshot(HashMap<String, Vec<u8>>);

impl KeyValueStore for Snapshot {
    type Error = Error;

    fn set(&self, _: &str, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let is_answer = |key: &str| key.contains("answer to");
        let mut entries = self.0.iter();
        let entry = entries.find(|(known, _)| *known == key || is_answer(known) && is_answer(key));
        Ok(entry.map(|(_, value)| value.clone()))
    }
}

#[test]
fn all_that_is_in_the_store_does_not_admit_a_process() {
    let Some(hosts) = Hosts::new(2) else { return };
    let store = Store::default();
    let hosts_seen = on_ranks(2, move |rank| {
        hosts.enter(rank);
        let (config, group) = (Config::new(), group(rank, 2, DEADLINE));
        let job = PreparedJob::through_store(&config, &store, group).unwrap();
        if rank == 1 {
            let snapshot = Snapshot(store.0.lock().unwrap().clone());
            let stranger = PreparedJob::through_store(&config, &snapshot, group).unwrap();
            let error = stranger.connect(&Config::new().start_timeout(Duration::from_secs(2)));
            assert_mentions(error.unwrap_err(), &["belongs to another job"]);
        }
        job.connect(&config).unwrap().host_of(1)
    });
    assert_eq!(hosts_seen, [Some(1); 2]);
}

#[test]
fn a_job_on_one_host_opens_no_port() {
    let Some(hosts) = Hosts::new(1) else { return };
    let store = Store::default();
    let listeners = on_ranks(2, move |rank| {
        hosts.enter(0);
        let job = PreparedJob::through_store(&Config::new(), &store, group(rank, 2, DEADLINE));
        let listeners = hosts.listeners(0);
        job.unwrap().connect(&Config::new()).unwrap();
        listeners
    });
    assert_eq!(listeners, [[], []]);
}

#[test]
fn only_a_group_of_all_ranks_uses_the_coordinator() {
    let store = Store::default();
    let results = on_ranks(2, move |rank| {
        let config = Config::new().coordinator("not an address").secret(support::SECRET);
        let whole = group(rank, 2, DEADLINE);
        let part = StoreGroup { has_all_ranks: false, ..whole };
        (start(&store, &config, whole), start(&store, &config, part))
    });
    for (whole, part) in results {
        assert_mentions(whole.unwrap_err(), &["RINGFUSE_COORDINATOR", "expected host:port"]);
        assert_eq!(part, Ok(vec![0, 0]));
    }
}

#[test]
fn a_rank_with_a_secret_takes_no_key_from_the_store() {
    let Some(hosts) = Hosts::new(2).map(Arc::new) else { return };
    for (owner, expected) in
        [(0, "on rank 0, but not on every"), (1, "on rank 1, but not on rank 0")]
    {
        let (hosts, store) = (hosts.clone(), Store::default());
        let results = on_ranks(2, move |rank| {
            hosts.enter(rank);
            let config =
                if rank == owner { Config::new().secret(support::SECRET) } else { Config::new() };
            PreparedJob::through_store(&config, &store, group(rank, 2, DEADLINE)).err()
        });
        assert_eq!(results[0], None);
        assert_mentions(results[1].as_ref().unwrap(), &["RINGFUSE_SECRET is set", expected]);
    }
}

#[test]
fn a_failure_of_rank_0_fails_the_other_ranks() {
    let Some(hosts) = Hosts::new(2) else { return };
    let store = Store::default();
    let errors = on_ranks(2, move |rank| {
        hosts.enter(rank);
        start(&store, &Config::new().interface("ib7"), group(rank, 2, DEADLINE)).unwrap_err()
    });
    assert_eq!([errors[0].kind(), errors[1].kind()], [ErrorKind::Config, ErrorKind::Startup]);
    assert_mentions(&errors[1], &["rank 0 cannot set up the rendezvous", "\"ib7\""]);
}
