use std::sync::Arc;

use loom::thread;

use super::atomic::Ordering::Relaxed;
use super::atomic::{AtomicBool, AtomicU32};
use super::{Sleeper, model};
use crate::{SleepFlag, SleepState};

#[test]
fn a_sleeper_misses_no_news_from_two_sources() {
    for (state, urgent) in [(SleepState::Waiting, false), (SleepState::Idle, true)] {
        model(3, move || {
            let sleeper = Sleeper::new();
            let news = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
            let threads = news.clone().map(|news| {
                let notifier = sleeper.notifier.clone();
                thread::spawn(move || {
                    news.store(true, Relaxed);
                    notifier.notify(urgent);
                })
            });
            sleeper.until(state, || news.iter().all(|news| news.load(Relaxed)));
            threads.into_iter().for_each(|thread| thread.join().unwrap());
        });
    }
}

#[test]
fn only_urgent_news_wakes_an_idle_engine_and_only_once() {
    model(3, || {
        let word = AtomicU32::new(0);
        let flag = SleepFlag(&word);
        flag.set(SleepState::Idle);
        assert!(!flag.must_wake(false) && flag.is(SleepState::Idle));
        assert!(flag.must_wake(true) && !flag.must_wake(true));
    });
}
