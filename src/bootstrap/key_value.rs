//! A [`Bootstrap`] over a key-value store that has no barrier, such as those of PyTorch.
//!
//! The store may still hold anything of an earlier job, or of an attempt that timed out. So each
//! rank first puts a new nonce there. Rank 0 answers each nonce with a new *prefix*, and the rank
//! confirms under that prefix. All later keys have the prefix, so no stale value is ever read.

use std::time::Duration;

use proto::Rank;

use super::find_rank_0::Bootstrap;
use super::wait::Deadline;
use crate::error::{Error, Result, error};
use crate::sys;

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// A map that all ranks share.
pub trait KeyValueStore {
    /// Why the store cannot be used, or why the job cannot start.
    type Error: From<Error>;

    /// Stores `value`, in place of any earlier value of `key`.
    fn set(&self, key: &str, value: &[u8]) -> Result<(), Self::Error>;

    /// Returns `None` if the key has no value. It does not wait for one.
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Self::Error>;
}

pub(crate) struct KeyValueBootstrap<'a, S> {
    store: &'a S,
    rank: Rank,
    size: usize,
    timeout: Duration,
    deadline: Deadline,
    prefix: String,
    /// How many gathers and broadcasts have begun.
    calls: usize,
}

impl<'a, S: KeyValueStore> KeyValueBootstrap<'a, S> {
    /// Agrees on the prefix. `timeout` limits this call and all later ones together.
    pub fn connect(
        store: &'a S,
        rank: Rank,
        size: usize,
        timeout: Duration,
    ) -> Result<Self, S::Error> {
        let deadline = Deadline::after(timeout);
        let mut this =
            Self { store, rank, size, timeout, deadline, prefix: String::new(), calls: 0 };
        if rank == 0 {
            this.prefix = format!("ringfuse/{}", new_nonce()?);
            this.answer_nonces()?;
        } else {
            this.prefix = this.ask_for_prefix()?;
            store.set(&this.confirmation_key(rank), b"confirmed")?;
        }
        Ok(this)
    }

    /// A nonce may be stale, so a rank is answered again and again until it has confirmed.
    fn answer_nonces(&self) -> Result<(), S::Error> {
        self.wait_for_others(|rank| {
            if self.store.get(&self.confirmation_key(rank))?.is_some() {
                return Ok(true);
            }
            if let Some(nonce) = self.store.get(&nonce_key(rank))? {
                let key = answer_key(&String::from_utf8_lossy(&nonce));
                self.store.set(&key, self.prefix.as_bytes())?;
            }
            Ok(false)
        })
    }

    fn ask_for_prefix(&self) -> Result<String, S::Error> {
        let nonce = new_nonce()?;
        self.store.set(&nonce_key(self.rank), nonce.as_bytes())?;
        match self.poll(|| self.store.get(&answer_key(&nonce)))? {
            Some(prefix) => Ok(String::from_utf8_lossy(&prefix).into_owned()),
            None => Err(self.timed_out(&[0])),
        }
    }

    /// On rank 0, waits until `has_arrived` has returned true once for each other rank.
    fn wait_for_others(
        &self,
        mut has_arrived: impl FnMut(Rank) -> Result<bool, S::Error>,
    ) -> Result<(), S::Error> {
        let mut missing: Vec<Rank> = (1..self.size).collect();
        let outcome = self.poll(|| {
            for rank in std::mem::take(&mut missing) {
                if !has_arrived(rank)? {
                    missing.push(rank);
                }
            }
            Ok(missing.is_empty().then_some(()))
        })?;
        outcome.ok_or_else(|| self.timed_out(&missing))
    }

    /// Repeats `attempt` until it gives a value. Returns `None` if the deadline passes first.
    fn poll<T>(
        &self,
        mut attempt: impl FnMut() -> Result<Option<T>, S::Error>,
    ) -> Result<Option<T>, S::Error> {
        let mut pause = FIRST_PAUSE;
        loop {
            let value = attempt()?;
            if value.is_some() || self.deadline.has_passed() {
                return Ok(value);
            }
            std::thread::sleep(pause);
            pause = pause.mul_f32(1.2).min(LONGEST_PAUSE);
        }
    }

    /// The ranks to blame when rank 0 is silent: those for which it waits, or else rank 0 itself.
    fn missing_ranks(&self) -> Result<Vec<Rank>, S::Error> {
        let mut missing = Vec::new();
        for rank in 1..self.size {
            if self.store.get(&self.confirmation_key(rank))?.is_none() {
                missing.push(rank);
            }
        }
        Ok(if missing.is_empty() { vec![0] } else { missing })
    }

    fn timed_out(&self, missing: &[Rank]) -> S::Error {
        let seconds = self.timeout.as_secs_f64();
        let size = self.size;
        error!(Startup, "ranks {missing:?} of {size} did not call init() within {seconds} s").into()
    }

    fn confirmation_key(&self, rank: Rank) -> String {
        format!("{}/rank {rank}", self.prefix)
    }

    /// The key of what `rank` sends in the current call.
    fn value_key(&self, rank: Rank) -> String {
        format!("{}/call {} of {rank}", self.prefix, self.calls)
    }
}

impl<S: KeyValueStore> Bootstrap for KeyValueBootstrap<'_, S> {
    type Error = S::Error;

    fn rank(&self) -> Rank {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn gather(&mut self, own: &[u8]) -> Result<Vec<u8>, S::Error> {
        self.calls += 1;
        if self.rank != 0 {
            self.store.set(&self.value_key(self.rank), own)?;
            return Ok(Vec::new());
        }
        let mut values = vec![own.to_vec(); self.size];
        self.wait_for_others(|rank| {
            let Some(value) = self.store.get(&self.value_key(rank))? else { return Ok(false) };
            values[rank] = value;
            Ok(true)
        })?;
        Ok(values.concat())
    }

    fn broadcast(&mut self, own: &[u8]) -> Result<Vec<u8>, S::Error> {
        self.calls += 1;
        let key = self.value_key(0);
        if self.rank == 0 {
            self.store.set(&key, own)?;
            return Ok(own.to_vec());
        }
        match self.poll(|| self.store.get(&key))? {
            Some(value) => Ok(value),
            None => Err(self.timed_out(&self.missing_ranks()?)),
        }
    }
}

fn new_nonce() -> Result<String> {
    let bytes = sys::random().map_err(|why| error!(System, "cannot make a nonce: {why}"))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

fn nonce_key(rank: Rank) -> String {
    format!("ringfuse/nonce of {rank}")
}

fn answer_key(nonce: &str) -> String {
    format!("ringfuse/answer to {nonce}")
}
