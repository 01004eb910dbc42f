//! Graphs and schedules. `bluefog.topology` wraps these classes.

mod convert;
mod dynamic;
mod graph;
mod schedule;
mod watched;

use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<graph::Graph>()?;
    module.add_class::<schedule::Schedule>()?;
    module.add_class::<dynamic::PeerRounds>()
}
