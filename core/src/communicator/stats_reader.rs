//! A timeline's view of the engine's counters.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bluefog_engine::{ClockSample, Stats};
use bluefog_membership::Rank;

use super::Communicator;
use super::driver::Driver;

/// It does not keep the communicator alive.
pub(crate) struct StatsReader(Weak<Driver>);

impl StatsReader {
    /// Has the engine note clock samples from now on.
    pub fn attach(communicator: &Communicator) -> Self {
        communicator.driver.inspect(|engine| engine.keep_clock_samples(true));
        Self(Arc::downgrade(&communicator.driver))
    }

    /// The counters, and the clock samples since the last reading.
    pub fn read(&self) -> Option<(Stats, BTreeMap<Rank, Vec<ClockSample>>)> {
        Some(self.0.upgrade()?.inspect(|engine| (engine.stats(), engine.take_clock_samples())))
    }

    /// This is not left to `drop`, which may run inside the engine.
    pub fn detach(self) {
        if let Some(driver) = self.0.upgrade() {
            driver.inspect(|engine| engine.keep_clock_samples(false));
        }
    }
}
