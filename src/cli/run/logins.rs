//! Decides when each ssh login starts, and which ones are tried again.
//!
//! By default, an ssh server drops new connections at random once 10 logins are unfinished
//! (`MaxStartups`). If the hosts are behind a jump host, all logins of a job pass through one server.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::hosts::HostId;

/// How many logins may be unfinished at a time.
const CONCURRENT: usize = 8;
/// An older login does not count as unfinished, so that hosts which are down hold up no others.
const COUNTED_TIME: Duration = Duration::from_secs(5);
pub const MAX_TRIES: u32 = 5;
/// The pause before the second try. It doubles with each further one.
const FIRST_PAUSE: Duration = Duration::from_millis(250);

/// The logins that have been requested and have not finished.
#[derive(Default)]
pub struct Logins(BTreeMap<HostId, Login>);

struct Login {
    host: String,
    tries: u32,
    state: State,
}

enum State {
    DueAt(Instant),
    StartedAt(Instant),
}

impl Logins {
    pub fn request(&mut self, id: HostId, host: &str, now: Instant) {
        self.0.insert(id, Login { host: host.to_owned(), tries: 0, state: State::DueAt(now) });
    }

    /// Returns the hosts whose logins must start now.
    pub fn poll(&mut self, now: Instant) -> Vec<(HostId, String)> {
        let counts =
            |it: &&Login| matches!(it.state, State::StartedAt(at) if now < at + COUNTED_TIME);
        let room = CONCURRENT.saturating_sub(self.0.values().filter(counts).count());
        let due =
            self.0.iter_mut().filter(|(_, it)| matches!(it.state, State::DueAt(at) if at <= now));
        let start = |(&id, login): (&HostId, &mut Login)| {
            login.tries += 1;
            login.state = State::StartedAt(now);
            (id, login.host.clone())
        };
        due.take(room).map(start).collect()
    }

    /// The login has succeeded, or has failed for good.
    pub fn finish(&mut self, id: HostId) {
        self.0.remove(&id);
    }

    /// Plans another try of a login that has been dropped. Returns false if it has no tries left.
    pub fn retry(&mut self, id: HostId, now: Instant) -> bool {
        let Some(login) = self.0.get_mut(&id).filter(|login| login.tries < MAX_TRIES) else {
            return false;
        };
        login.state = State::DueAt(now + FIRST_PAUSE * 2_u32.pow(login.tries - 1));
        true
    }
}

/// Whether ssh's standard error says that a server has dropped the login. Its exit status is 255 for
/// every failure.
pub fn is_dropped(errors: &str) -> bool {
    const DROPPED: [&str; 3] =
        ["_exchange_identification: ", "Connection closed by ", "Connection reset by "];
    // When the login to a jump host fails, ssh reports a closed connection too. Another try would not
    // help, and failed logins can lock an account.
    const REFUSED: [&str; 6] = [
        "Permission denied",
        "Too many authentication failures",
        "Host key verification failed",
        "Could not resolve hostname",
        "connect to host",
        "open failed",
    ];
    let has_any = |phrases: &[&str]| phrases.iter().any(|phrase| errors.contains(phrase));
    has_any(&DROPPED) && !has_any(&REFUSED)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_starts_when_another_has_finished_or_has_been_silent_for_long() {
        let (mut logins, start) = (Logins::default(), Instant::now());
        (0..100).for_each(|id| logins.request(id, "host", start));
        assert_eq!(logins.poll(start).len(), CONCURRENT);
        assert_eq!(logins.poll(start), []);
        logins.finish(3);
        assert_eq!(logins.poll(start), [(CONCURRENT, "host".to_owned())]);
        assert_eq!(logins.poll(start + COUNTED_TIME).len(), CONCURRENT);
    }
}
