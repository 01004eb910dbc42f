//! The job's members.

use std::sync::Arc;

use bluefog_core::{Rank, View, ViewNumber};
use pyo3::prelude::*;

/// One numbered state of the job's membership.
#[pyclass(frozen, module = "bluefog._native")]
pub struct MembershipView(pub Arc<View>);

#[pymethods]
impl MembershipView {
    /// 0 at first, and one more after each change of the members.
    #[getter]
    fn number(&self) -> ViewNumber {
        self.0.number()
    }

    /// In ascending order.
    #[getter]
    fn members(&self) -> Vec<Rank> {
        self.0.members().collect()
    }

    /// Oldest first.
    #[getter]
    fn lost(&self) -> &[Rank] {
        self.0.lost()
    }
}
