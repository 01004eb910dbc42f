//! The Python program, as a wait sees it.

use pyo3::prelude::*;

/// Runs on the waiting caller's own thread.
pub struct Program;

/// Python code may run a signal's handler, so an error here is an interruption too.
fn ask<'py>(py: Python<'py>, question: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("bluefog._caller")?.call_method0(question)
}

impl bluefog_core::Waiter for Program {
    type Interruption = PyErr;

    fn check(&mut self) -> PyResult<bool> {
        Python::attach(|py| py.check_signals().and_then(|()| ask(py, "is_alone")?.is_truthy()))
    }

    fn place(&mut self) -> PyResult<Option<String>> {
        Python::attach(|py| ask(py, "place")?.extract())
    }
}
