//! Arguments in and errors out, with messages that name the bad value.

use bluefog_topology::Error;
use pyo3::exceptions::{PyMemoryError, PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;

/// Any Python object. Arguments arrive as these, since PyO3's own conversions name neither the
/// value nor, for a negative one, the argument.
pub type Argument<'a, 'py> = &'a Bound<'py, PyAny>;

/// A non-negative integer of any type that has `__index__`, such as numpy's.
pub fn natural(name: &str, value: Argument) -> PyResult<usize> {
    value.extract().or_else(|error: PyErr| {
        Err(if !error.is_instance_of::<PyOverflowError>(value.py()) {
            PyTypeError::new_err(format!("{name} must be an integer, got {value:?}"))
        } else if value.lt(0)? {
            PyValueError::new_err(format!("{name} must not be negative, got {value}"))
        } else {
            PyValueError::new_err(format!("{name} is too large, got {value}"))
        })
    })
}

/// The Python exception for a refused argument.
pub fn exception(error: Error) -> PyErr {
    match error {
        Error::TooManyEdges { .. } | Error::MatrixTooLarge(_) => {
            PyMemoryError::new_err(error.to_string())
        }
        _ => PyValueError::new_err(error.to_string()),
    }
}
