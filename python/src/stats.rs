//! The engine's counters, under the names that `bf.stats` gives them.

use bluefog_core::{PeerStats, Stats};
use pyo3::prelude::*;
use pyo3::types::PyDict;

pub fn flatten<'py>(py: Python<'py>, stats: &Stats) -> PyResult<Bound<'py, PyDict>> {
    let flat = PyDict::new(py);
    let total = |count: fn(&PeerStats) -> u64| stats.peers.values().map(count).sum::<u64>();
    flat.set_item("calls", stats.calls)?;
    flat.set_item("ranks_lost", stats.losses.len())?;
    flat.set_item("ranks_joined", stats.arrivals.len())?;
    flat.set_item("seconds/computing", stats.computing.as_secs_f64())?;
    flat.set_item("seconds/transferring", stats.transferring.as_secs_f64())?;
    flat.set_item("seconds/waiting", stats.waiting.as_secs_f64())?;
    flat.set_item("bytes/sent", total(|peer| peer.sent))?;
    flat.set_item("bytes/received", total(|peer| peer.received))?;
    for (rank, peer) in &stats.peers {
        flat.set_item(format!("bytes_to/{rank}"), peer.sent)?;
        flat.set_item(format!("bytes_from/{rank}"), peer.received)?;
        flat.set_item(format!("seconds_waiting_for/{rank}"), peer.waited.as_secs_f64())?;
    }
    Ok(flat)
}
