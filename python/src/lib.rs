//! `bluefog._native`: converts between Python and the Rust crates, and does nothing else.

mod topology;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    topology::register(module)
}
