//! How the processes of an elastic job agree on its next generation.
//!
//! Each generation chooses its successor by one round of Paxos, in which its members vote. A quorum
//! is a majority of the members that are not *proven* dead. A proof is more than the news of a
//! death: it carries the last [`Vote`] of the dead, which it recorded before anyone heard of it. So
//! a member that wakes among the dead learns whether they went on without it.
//!
//! Why a generation has one successor: let `Q` accept a roster at ballot `b`, with the deaths `D`,
//! and let `P` promise a later ballot, with the deaths `E`. A leader whose dead have promised a
//! higher ballot than its own starts again, so nobody of `P` is in `D`. If nobody of `Q` were in `P`
//! or `E`, each of `Q` and `P` would outnumber the other. So the later leader sees `Q`'s roster, and
//! proposes that.
//!
//! Letters may be lost, repeated or overtaken. Whoever waits for an answer repeats itself.

mod campaign;
mod candidate;
mod letter;
mod lobby;
mod voter;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use self::candidate::Candidate;
pub(crate) use self::letter::{Letter, Peer, PeerId, Recipient, Roster, Testament};
use self::letter::{Note, Stamp, Vote};
use self::lobby::Lobby;
use self::voter::Voter;
use crate::error::{Error, error};

/// How often a process that waits for an answer repeats itself.
const REPEAT: Duration = Duration::from_millis(100);

/// The settings that these rules use.
#[derive(Clone, Debug)]
pub(crate) struct Terms {
    pub min_ranks: usize,
    /// How many processes found the job, if this one is among them.
    pub founders: Option<usize>,
    /// How long a process looks for a running job before it founds one.
    pub search: Duration,
    pub start_timeout: Duration,
    pub peer_timeout: Duration,
    /// Names and values on which all processes must agree.
    pub shared: Vec<(String, String)>,
}

/// What the rules ask of their process.
#[derive(Debug)]
pub(crate) enum Verdict {
    /// This process is a member of a new generation, and the one before is over.
    Begin(Arc<Roster>),
    /// This process has no further part in the job. Nothing follows.
    Over(Error),
}

/// One process's part.
pub(crate) struct Succession {
    desk: Desk,
    role: Role,
}

enum Role {
    /// It has yet to be admitted.
    Candidate(Candidate),
    Voter(Box<Voter>),
}

/// What both roles work with.
struct Desk {
    me: Peer,
    terms: Terms,
    /// The newest that this process knows of, whether or not it is in it.
    roster: Option<Arc<Roster>>,
    lobby: Lobby,
    /// Each with its last vote, and the generation in which that was cast.
    deaths: BTreeMap<PeerId, (Option<Stamp>, Vote)>,
    /// A member has ended after the job's work was done.
    is_work_done: bool,
    is_over: bool,
    letters: VecDeque<(Recipient, Letter)>,
    verdicts: VecDeque<Verdict>,
}

impl Succession {
    /// Time starts at zero here.
    pub fn new(me: Peer, terms: Terms) -> Self {
        let (roster, lobby, deaths, is_work_done, is_over, letters, verdicts) = Default::default();
        let desk =
            Desk { me, terms, roster, lobby, deaths, is_work_done, is_over, letters, verdicts };
        Self { desk, role: Role::Candidate(Candidate::default()) }
    }

    /// What the others may learn once this process is dead. It must be recorded where they can
    /// find it before any letter is sent.
    pub fn testament(&self, is_work_done: bool) -> Testament {
        match &self.role {
            Role::Candidate(_) => Testament::default(),
            Role::Voter(voter) => Testament {
                roster: self.desk.roster.clone(),
                vote: voter.vote.clone(),
                is_work_done,
            },
        }
    }

    /// Whether any process waits to be admitted.
    pub fn has_newcomers(&self) -> bool {
        self.desk.lobby.waiting().next().is_some()
    }

    /// Whether a member of this generation has died before the work was done.
    pub fn has_lost_member(&self) -> bool {
        let mut members = self.desk.roster.iter().flat_map(|roster| &roster.members);
        !self.desk.is_work_done && members.any(|member| self.desk.deaths.contains_key(&member.id))
    }

    /// Asks for a successor to `generation`, unless it has one.
    pub fn end_generation(&mut self, generation: u64, now: Duration) {
        if let Role::Voter(voter) = &mut self.role
            && self.desk.roster().generation == generation
        {
            voter.alarm(now);
        }
        self.handle_tick(now);
    }

    /// Ends this process's part, with a proof of that for those on other hosts.
    pub fn leave(&mut self, is_work_done: bool) {
        let (testament, desk) = (self.testament(is_work_done), &mut self.desk);
        let members = desk.roster.iter().flat_map(|roster| &roster.members);
        let others: Vec<_> = members.chain(desk.lobby.waiting()).cloned().collect();
        others.iter().for_each(|peer| desk.send(peer, Note::Farewell(testament.clone())));
        desk.is_over = true;
    }

    pub fn handle_letter(&mut self, Letter { from, stamp, note }: Letter, now: Duration) {
        if self.desk.is_over {
            return;
        }
        let ours = self.desk.stamp();
        match note {
            Note::Farewell(testament) => return self.handle_death(from.id, testament, now),
            Note::Roster(roster) => self.learn(roster, now),
            Note::Knock { shared, founders } => {
                self.answer_knock(from, stamp, &shared, founders, now)
            }
            _ if stamp.is_some_and(|stamp| stamp.is_after(ours)) => {
                self.desk.send(&from, Note::Here)
            }
            _ if ours.is_some_and(|ours| ours.is_after(stamp)) => self.desk.send_roster(&from),
            note => match &mut self.role {
                Role::Candidate(candidate) => candidate.hear(&mut self.desk, note, now),
                Role::Voter(voter) if stamp == ours => voter.hear(&mut self.desk, &from, note, now),
                Role::Voter(_) => {}
            },
        }
        self.handle_tick(now);
    }

    /// Says that the process has certainly ended, and left this.
    pub fn handle_death(&mut self, id: PeerId, testament: Testament, now: Duration) {
        let Testament { roster, vote, is_work_done } = testament;
        let stamp = roster.as_deref().map(Roster::stamp);
        self.desk.deaths.insert(id, (stamp, vote));
        self.desk.lobby.remove(id);
        if let Some(roster) = roster {
            self.learn(roster, now);
        }
        self.desk.is_work_done |= is_work_done && stamp == self.desk.stamp();
        self.handle_tick(now);
    }

    /// Says that nothing listens where the process did. That is no proof, but ends the wait for it.
    pub fn handle_refusal(&mut self, id: PeerId, now: Duration) {
        self.desk.lobby.remove(id);
        if let Role::Voter(voter) = &mut self.role {
            voter.stop_waiting_for(id);
        }
        self.handle_tick(now);
    }

    /// Must be called at least as often as [`REPEAT`].
    pub fn handle_tick(&mut self, now: Duration) {
        self.desk.lobby.expire(now);
        let chosen = match &mut self.role {
            _ if self.desk.is_over => None,
            Role::Candidate(candidate) => candidate.advance(&mut self.desk, now),
            Role::Voter(voter) => voter.advance(&mut self.desk, now),
        };
        if let Some(roster) = chosen {
            let before = self.desk.roster.clone();
            let dropped = before.iter().flat_map(|before| &before.members);
            for peer in dropped.filter(|peer| !roster.has(peer.id)).chain(&roster.members) {
                self.desk.send(peer, Note::Roster(roster.clone()));
            }
            self.learn(roster, now);
        }
    }

    pub fn poll_letter(&mut self) -> Option<(Recipient, Letter)> {
        self.desk.letters.pop_front()
    }

    pub fn poll_verdict(&mut self) -> Option<Verdict> {
        self.desk.verdicts.pop_front()
    }

    /// Takes in a roster that has been chosen.
    fn learn(&mut self, roster: Arc<Roster>, now: Duration) {
        let desk = &mut self.desk;
        let is_in = roster.has(desk.me.id);
        let is_news = match self.role {
            Role::Candidate(_) if is_in => {
                !desk.stamp().is_some_and(|it| it.is_after(Some(roster.stamp())))
            }
            _ => roster.stamp().is_after(desk.stamp()),
        };
        if desk.is_over || !is_news {
            return;
        }
        let generation = roster.generation;
        desk.deaths.retain(|id, _| roster.has(*id));
        roster.members.iter().for_each(|member| desk.lobby.remove(member.id));
        desk.is_work_done = false;
        match &mut self.role {
            _ if is_in => {
                desk.roster = Some(roster.clone());
                desk.verdicts.push_back(Verdict::Begin(roster));
                self.role = Role::Voter(Box::default());
            }
            Role::Candidate(candidate) => {
                desk.roster = Some(roster);
                *candidate = Candidate::answered_at(now);
            }
            Role::Voter(_) => {
                // Its testament must show that its generation is over.
                desk.roster = Some(roster);
                self.role = Role::Voter(Box::default());
                desk.give_up(error!(
                    PeerLost,
                    "the job has gone on without this process, as generation {generation}: it was \
                     stopped, starved or cut off for too long. Start it again to rejoin"
                ));
            }
        }
    }

    fn answer_knock(
        &mut self,
        from: Peer,
        stamp: Option<Stamp>,
        shared: &[(String, String)],
        founders: Option<usize>,
        now: Duration,
    ) {
        let (desk, is_member) = (&mut self.desk, matches!(self.role, Role::Voter(_)));
        if (!is_member && founders.is_none()) || desk.deaths.contains_key(&from.id) {
            return;
        }
        let is_in = is_member && desk.roster().has(from.id);
        match lobby::objection(&desk.terms.shared, shared) {
            Some(cause) => return desk.send(&from, Note::Refusal(cause)),
            // One that knows the roster has had a letter, which shows that it can be reached.
            None if is_in || (is_member && stamp != desk.stamp()) => {}
            None => desk.lobby.admit(from.clone(), founders, now),
        }
        if is_member && stamp == desk.stamp() {
            desk.send(&from, Note::Here);
        } else if is_member {
            desk.send_roster(&from);
        }
    }
}

impl Desk {
    /// Only for a voter.
    fn roster(&self) -> Arc<Roster> {
        self.roster.clone().expect("a voter is in a generation")
    }

    fn stamp(&self) -> Option<Stamp> {
        self.roster.as_deref().map(Roster::stamp)
    }

    fn send(&mut self, to: &Peer, note: Note) {
        if to.id != self.me.id && !self.deaths.contains_key(&to.id) {
            self.post(Recipient::Peer(to.clone()), note);
        }
    }

    fn post(&mut self, to: Recipient, note: Note) {
        self.letters.push_back((to, Letter { from: self.me.clone(), stamp: self.stamp(), note }));
    }

    fn send_roster(&mut self, to: &Peer) {
        self.send(to, Note::Roster(self.roster()));
    }

    fn give_up(&mut self, cause: Error) {
        if !std::mem::replace(&mut self.is_over, true) {
            self.verdicts.push_back(Verdict::Over(cause));
        }
    }
}

/// Whether it is time to repeat something that was `last` said then. If so, it counts as said now.
fn is_due(last: &mut Option<Duration>, now: Duration) -> bool {
    let is_due = last.is_none_or(|last| now - last >= REPEAT);
    if is_due {
        *last = Some(now);
    }
    is_due
}

#[cfg(test)]
#[path = "../../../tests/simulation/succession.rs"]
mod simulation;
