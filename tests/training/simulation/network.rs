//! Collectives for ranks that are futures on one thread, and the scheduler that polls them at random.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use fastrand::Rng;
use ringfuse::training::step::{GATHER_NAME, Heard, Layout, SUM_NAME, Statement};

#[derive(Clone, Debug)]
pub enum Part {
    Summands([u64; 2]),
    Bytes(Vec<u8>),
    Gradients(Layout, Vec<f64>),
}

/// The n-th calls of all ranks under one name.
#[derive(Default)]
pub struct Round {
    parts: RefCell<BTreeMap<usize, Part>>,
    is_closed: RefCell<bool>,
}

#[derive(Default)]
struct State {
    open: BTreeMap<String, VecDeque<Rc<Round>>>,
    joined: BTreeSet<usize>,
    joins_ended: u64,
    /// The names of the rounds that have closed, in order.
    closed: Vec<String>,
    events: u64,
}

pub struct Network {
    pub size: usize,
    state: RefCell<State>,
}

impl Network {
    pub fn new(size: usize) -> Self {
        Self { size, state: RefCell::default() }
    }

    pub fn closed(&self) -> Vec<String> {
        self.state.borrow().closed.clone()
    }

    pub fn submit(&self, rank: usize, name: &str, part: Part) -> Rc<Round> {
        let mut state = self.state.borrow_mut();
        let rounds = state.open.entry(name.into()).or_default();
        if rounds.iter().all(|round| round.parts.borrow().contains_key(&rank)) {
            rounds.push_back(Rc::default());
        }
        let round =
            rounds.iter().find(|it| !it.parts.borrow().contains_key(&rank)).unwrap().clone();
        round.parts.borrow_mut().insert(rank, part);
        self.close_rounds(&mut state);
        round
    }

    /// Returns the part of each rank that had not joined.
    pub async fn wait(&self, round: &Round) -> BTreeMap<usize, Part> {
        until(|| *round.is_closed.borrow()).await;
        self.state.borrow_mut().events += 1;
        round.parts.borrow().clone()
    }

    /// Returns the number of joins that have ended, this one included.
    pub async fn join(&self, rank: usize) -> u64 {
        let earlier = self.state.borrow().joins_ended;
        self.enter_join(rank);
        until(|| self.state.borrow().joins_ended > earlier).await;
        earlier + 1
    }

    pub fn enter_join(&self, rank: usize) {
        let mut state = self.state.borrow_mut();
        state.joined.insert(rank);
        self.close_rounds(&mut state);
        if state.joined.len() == self.size {
            state.joined.clear();
            state.joins_ended += 1;
        }
    }

    pub async fn say(&self, rank: usize, statement: &Statement) -> Heard {
        if let Some(own) = statement.summands() {
            let mut sums = [0_u64; 2];
            for part in self.wait(&self.submit(rank, SUM_NAME, Part::Summands(own))).await.values()
            {
                let Part::Summands(terms) = part else { unreachable!() };
                sums = [0, 1].map(|index| sums[index].wrapping_add(terms[index]));
            }
            if let Some(heard) = statement.if_unanimous(sums) {
                return heard;
            }
        }
        let round = self.submit(rank, GATHER_NAME, Part::Bytes(statement.bytes().into()));
        let (mut all, mut counts) = (Vec::new(), vec![0; self.size]);
        for (rank, part) in self.wait(&round).await {
            let Part::Bytes(bytes) = part else { unreachable!() };
            counts[rank] = bytes.len();
            all.extend(bytes);
        }
        Heard::gathered(&all, &counts, 0..self.size)
    }

    /// Runs one future for each rank, in an order that the seed decides. Panics if they all wait.
    pub fn run<'a, T, F: Future<Output = T> + 'a>(
        &self,
        seed: u64,
        rank: impl Fn(usize) -> F,
    ) -> Vec<T> {
        let mut running: Vec<(usize, Pin<Box<F>>)> =
            (0..self.size).map(|number| (number, Box::pin(rank(number)))).collect();
        let (mut rng, mut results) = (Rng::with_seed(seed), BTreeMap::new());
        while !running.is_empty() {
            let before = (self.state.borrow().events, running.len());
            rng.shuffle(&mut running);
            running.retain_mut(|(number, future)| {
                match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                    Poll::Ready(result) => results.insert(*number, result).is_some(),
                    Poll::Pending => true,
                }
            });
            let state = self.state.borrow();
            let open: Vec<_> = state.open.keys().collect();
            assert_ne!((state.events, running.len()), before, "seed {seed} hangs in {open:?}");
            assert!(state.events < 1_000_000, "seed {seed} does not end");
        }
        results.into_values().collect()
    }

    fn close_rounds(&self, state: &mut State) {
        state.events += 1;
        let State { open, joined, closed, .. } = state;
        open.retain(|name, rounds| {
            let is_complete = |round: &mut Rc<Round>| {
                let parts = round.parts.borrow();
                (0..self.size).all(|rank| joined.contains(&rank) || parts.contains_key(&rank))
            };
            while let Some(round) = rounds.pop_front_if(is_complete) {
                round.is_closed.replace(true);
                closed.push(name.clone());
            }
            !rounds.is_empty()
        });
    }
}

async fn until(is_over: impl Fn() -> bool) {
    poll_fn(|_| if is_over() { Poll::Ready(()) } else { Poll::Pending }).await;
}
