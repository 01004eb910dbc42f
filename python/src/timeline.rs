//! The trace, for the engine's operations and the program's own activities.

use std::path::PathBuf;
use std::sync::Arc;

use bluefog_core::{Ending, Rank};
use parking_lot::Mutex;
use pyo3::prelude::*;

/// One rank's trace file.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Timeline(pub Arc<bluefog_core::Timeline>);

#[pymethods]
impl Timeline {
    #[new]
    fn new(path: PathBuf, rank: Rank, size: usize, job: &str) -> PyResult<Self> {
        let timeline = bluefog_core::Timeline::create(&path, rank, size, job)?;
        timeline.clone().note_failure_at_exit();
        Ok(Self(timeline))
    }

    fn begin(&self, activity: String, tensor: &str) -> Span {
        Span(Mutex::new(Some(self.0.overlapping(activity, tensor))))
    }

    fn flush(&self, py: Python<'_>) {
        py.detach(|| self.0.flush());
    }

    fn end(&self, py: Python<'_>, has_failed: bool) {
        py.detach(|| self.0.end(if has_failed { Ending::Failed } else { Ending::Finished }));
    }

    fn note_consensus_distance(&self, distance: f64) {
        self.0.note_consensus_distance(distance);
    }
}

/// An activity that has begun.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Span(Mutex<Option<bluefog_core::Span>>);

#[pymethods]
impl Span {
    fn end(&self) {
        self.0.lock().take();
    }
}
