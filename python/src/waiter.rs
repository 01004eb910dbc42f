//! What a long wait asks of Python: whether Ctrl-C was pressed, and which line of the program waits.

use pyo3::prelude::*;

/// Runs on the waiting caller's own thread.
pub struct Program;

/// A daemon thread can outlive the interpreter, and attaching to one that has ended would crash.
pub fn if_running<T: Default>(action: impl FnOnce(Python<'_>) -> PyResult<T>) -> PyResult<T> {
    Python::try_attach(action).unwrap_or_else(|| Ok(T::default()))
}

/// Python code may run a signal's handler, so an error here is an interruption too.
fn ask<'py>(py: Python<'py>, question: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("bluefog._caller")?.call_method0(question)
}

impl bluefog_core::Waiter for Program {
    type Interruption = PyErr;

    fn check(&mut self) -> PyResult<bool> {
        if_running(|py| py.check_signals().and_then(|()| ask(py, "is_alone")?.is_truthy()))
    }

    fn location(&mut self) -> PyResult<Option<String>> {
        if_running(|py| ask(py, "place")?.extract())
    }

    fn pass_turn(&mut self) -> PyResult<bool> {
        if_running(|py| py.import("bluefog._turns")?.call_method0("pass_turn")?.is_truthy())
    }
}
