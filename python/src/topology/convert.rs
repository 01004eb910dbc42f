//! Arguments in and errors out, with messages that name the bad value.

use std::fmt::Display;

use bluefog_topology::{Error, Weights};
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

/// A number of any type that has `__float__`.
pub fn real(name: impl Display, value: Argument) -> PyResult<f64> {
    let rejection =
        |_: PyErr| PyTypeError::new_err(format!("{name} must be a float, got {value:?}"));
    value.extract().map_err(rejection)
}

/// The option that a string names.
pub fn choice<T: Copy>(name: &str, value: Argument, options: &[(&str, T)]) -> PyResult<T> {
    let given: Option<String> = value.extract().ok();
    let found = options.iter().find(|(option, _)| Some(*option) == given.as_deref());
    found.map(|&(_, chosen)| chosen).ok_or_else(|| {
        let names: Vec<_> = options.iter().map(|(option, _)| format!("'{option}'")).collect();
        PyValueError::new_err(format!("{name} must be one of {}, got {value:?}", names.join(", ")))
    })
}

/// `(self_weight, sources, destinations)`, the last two as `(rank, weight)` pairs.
pub type RankWeights = (f64, Vec<(usize, f64)>, Vec<(usize, f64)>);

pub fn rank_weights(weights: bluefog_topology::Result<Weights>) -> PyResult<RankWeights> {
    let Weights { self_weight, sources, destinations } = weights.map_err(exception)?;
    Ok((self_weight, sources, destinations))
}

/// The Python exception for a rejected argument.
pub fn exception(error: Error) -> PyErr {
    match error {
        Error::TooManyEdges { .. } | Error::MatrixTooLarge(_) | Error::TooManyRounds(_) => {
            PyMemoryError::new_err(error.to_string())
        }
        _ => PyValueError::new_err(error.to_string()),
    }
}
