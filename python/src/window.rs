//! Building operations on windows.

use std::sync::{Arc, OnceLock};

use bluefog_core::Rank;
use bluefog_core::ops::{self, SlotFacts, Update, Write};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::device::{Device, following};
use crate::memory::View;
use crate::operation::Operation;

/// What becomes of the push-sum weight.
#[pyclass(frozen, eq, from_py_object, module = "bluefog._native", rename_all = "UPPERCASE")]
#[derive(Clone, Copy, PartialEq)]
pub enum PushSum {
    Off,
    On,
    Divided,
}

impl From<PushSum> for ops::PushSum {
    fn from(mode: PushSum) -> Self {
        match mode {
            PushSum::Off => Self::Off,
            PushSum::On => Self::On,
            PushSum::Divided => Self::Divided,
        }
    }
}

/// Filled in when a slot is read.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Reading(Arc<OnceLock<SlotFacts>>);

#[pymethods]
impl Reading {
    /// The slot's writes, its age in seconds, and its p.
    fn facts(&self) -> Option<(u64, Option<f64>, f64)> {
        self.0.get().map(|facts| (facts.writes, facts.age.map(|age| age.as_secs_f64()), facts.p))
    }
}

type Edges = Vec<(Rank, f64)>;

/// One rank's part of a window.
#[pyclass(frozen, module = "bluefog._native")]
pub struct Window(ops::Window, Mutex<Vec<Arc<Py<Device>>>>);

impl Window {
    /// Notes a GPU on which the registered tensor may be from now on.
    fn note_device(&self, view: &Bound<'_, View>) {
        if let Some(new) = &view.get().device {
            let mut devices = self.1.lock();
            devices.retain(|device| device.get().index != new.get().index);
            devices.push(Arc::new(new.clone_ref(view.py())));
        }
    }

    /// For an operation that touches the registered tensor, and perhaps `other`.
    fn touching(
        &self,
        py: Python<'_>,
        operation: bluefog_core::Operation,
        other: Option<&Bound<'_, View>>,
    ) -> PyResult<Operation> {
        let own = self.1.lock().clone();
        let other = other.and_then(|view| view.get().device.as_ref());
        following(py, operation, own.iter().map(Arc::as_ref).chain(other)).map(Operation::from)
    }
}

#[pymethods]
impl Window {
    #[new]
    fn new(name: &str, view: &Bound<'_, View>, sources: Vec<Rank>) -> PyResult<Self> {
        let window = Self(ops::Window::new(name, View::tensor(view)?, sources), Mutex::default());
        window.note_device(view);
        Ok(window)
    }

    fn create(&self, py: Python<'_>, zero_init: bool) -> PyResult<Operation> {
        self.touching(py, self.0.create(zero_init), None)
    }

    fn reopen(&self, py: Python<'_>, vacated: Vec<Rank>) -> PyResult<Operation> {
        self.touching(py, self.0.reopen(vacated), None)
    }

    fn free(&self) -> Operation {
        self.0.free().into()
    }

    fn write(
        &self,
        view: &Bound<'_, View>,
        adds: bool,
        own: f64,
        destinations: Edges,
        locks: bool,
        push_sum: PushSum,
    ) -> PyResult<Operation> {
        let write = Write { adds, destinations, own, locks, push_sum: push_sum.into() };
        self.touching(view.py(), self.0.write(View::tensor(view)?, write), Some(view))
    }

    fn get(&self, sources: Edges, locks: bool, with_p: bool) -> Operation {
        self.0.get(sources, locks, with_p).into()
    }

    #[allow(clippy::too_many_arguments)]
    fn update(
        &self,
        py: Python<'_>,
        output: Option<&Bound<'_, View>>,
        own: f64,
        sources: Edges,
        resets: bool,
        locks: bool,
        push_sum: PushSum,
    ) -> PyResult<Operation> {
        let update = Update { own, sources, resets, locks, push_sum: push_sum.into() };
        self.touching(py, self.0.update(update, output.map(View::tensor).transpose()?), output)
    }

    fn read(
        &self,
        output: &Bound<'_, View>,
        source: Rank,
        resets: bool,
    ) -> PyResult<(Operation, Reading)> {
        let facts = Arc::new(OnceLock::new());
        let reading = Reading(facts.clone());
        let report = move |found| _ = facts.set(found);
        let read = self.0.read(source, View::tensor(output)?, resets, report);
        Ok((self.touching(output.py(), read, Some(output))?, reading))
    }

    fn lock(&self, ranks: Vec<Rank>, own: bool, locks: bool) -> Operation {
        match (own, locks) {
            (true, true) => self.0.lock_own(ranks),
            (true, false) => self.0.unlock_own(ranks),
            (false, _) => self.0.lock_remote(ranks, locks),
        }
        .into()
    }

    fn move_to(&self, view: &Bound<'_, View>) -> PyResult<Operation> {
        self.note_device(view);
        self.touching(view.py(), self.0.move_to(View::tensor(view)?), None)
    }

    fn publish(&self, py: Python<'_>) -> PyResult<Operation> {
        self.touching(py, self.0.publish(), None)
    }

    fn close(&self) {
        self.0.close();
    }

    fn versions(&self, py: Python<'_>) -> Vec<(Rank, u64)> {
        py.detach(|| self.0.versions())
    }

    fn has_heard_from(&self, py: Python<'_>, source: Rank) -> bool {
        py.detach(|| self.0.has_heard_from(source))
    }

    #[getter]
    fn p(&self, py: Python<'_>) -> f64 {
        py.detach(|| self.0.p())
    }

    #[setter]
    fn set_p(&self, py: Python<'_>, p: f64) {
        py.detach(|| self.0.set_p(p));
    }
}
