//! The job's members.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use bluefog_core::{Error, Job, Rank, Rerun, View, ViewNumber};
use pyo3::prelude::*;

use crate::errors::{communicator, exception};
use crate::waiter::Program;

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

    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    /// In ascending order.
    #[getter]
    fn members(&self) -> Vec<Rank> {
        self.0.members().collect()
    }

    /// As the members of a subgroup see it. `ranks` are theirs in the job, ascending.
    fn among(&self, ranks: Vec<Rank>) -> Self {
        Self(self.0.among(&ranks).into())
    }

    /// Oldest first.
    #[getter]
    fn lost(&self) -> &[Rank] {
        self.0.lost()
    }
}

/// This process's place in a job that may lose ranks. See [`bluefog_core::Members`].
#[pyclass(frozen, module = "bluefog._native")]
pub struct Members(pub Arc<Job>);

impl Members {
    fn get(&self) -> PyResult<&bluefog_core::Members> {
        communicator(&self.0).map(|_| self.0.members().expect("the job has members"))
    }

    fn wait<T: Send>(
        &self,
        py: Python<'_>,
        wait: impl FnOnce(&bluefog_core::Members, &mut Program) -> PyResult<Result<T, Error>> + Send,
    ) -> PyResult<T> {
        let members = self.get()?;
        py.detach(|| wait(members, &mut Program))?.map_err(exception)
    }
}

#[pymethods]
impl Members {
    /// The same text on all ranks of this job, and no other.
    #[getter]
    fn job_name(&self) -> PyResult<String> {
        Ok(format!("{:016x}", self.get()?.state().job))
    }

    #[getter]
    fn incarnation(&self) -> PyResult<u64> {
        Ok(self.get()?.incarnation)
    }

    #[getter]
    fn local_rank(&self) -> PyResult<usize> {
        Ok(self.get()?.local_rank)
    }

    #[getter]
    fn is_open(&self) -> PyResult<bool> {
        Ok(self.get()?.state().terms.max_ranks.is_some())
    }

    #[getter]
    fn is_newcomer(&self) -> PyResult<bool> {
        Ok(self.get()?.is_newcomer())
    }

    /// The members, in ascending order, as the log has them. A newcomer's view lacks them.
    #[getter]
    fn ranks(&self) -> PyResult<Vec<Rank>> {
        Ok(self.get()?.state().view.members().collect())
    }

    fn samples_of_lost(&self) -> PyResult<BTreeMap<Rank, u64>> {
        Ok(self.get()?.samples_of_lost())
    }

    #[getter]
    fn min_ranks(&self) -> PyResult<usize> {
        Ok(self.get()?.state().terms.min_ranks)
    }

    fn set_rerun(
        &self,
        command: Vec<OsString>,
        directory: PathBuf,
        environment: Vec<(OsString, OsString)>,
        contacts_variable: String,
    ) -> PyResult<()> {
        self.get()
            .map(|it| it.set_rerun(Rerun { command, directory, environment, contacts_variable }))
    }

    fn confirm(&self, py: Python<'_>) -> PyResult<()> {
        self.wait(py, |members, waiter| members.confirm(waiter))
    }

    /// Does nothing in a forked process, which may drop its copy of the loop.
    fn end_phase(&self, phase: u32) {
        self.get().into_iter().for_each(|members| members.end_phase(phase));
    }

    fn request_transition(&self, wants_to_leave: bool) -> PyResult<()> {
        self.get().map(|members| members.request_transition(wants_to_leave))
    }

    fn complete_transition(&self, py: Python<'_>, leaves: bool) -> PyResult<bool> {
        self.wait(py, |members, waiter| members.complete_transition(leaves, waiter))
    }

    fn set_briefing(&self, briefing: Vec<u8>) -> PyResult<()> {
        self.get().map(|members| members.set_briefing(briefing))
    }

    fn briefing(&self, py: Python<'_>) -> PyResult<Option<Vec<u8>>> {
        self.wait(py, |members, waiter| members.briefing(waiter))
    }

    /// Gives the step.
    fn enter(&self, py: Python<'_>, phase: u32) -> PyResult<Option<u64>> {
        Ok(self.wait(py, |members, waiter| members.enter(phase, waiter))?.map(|it| it.step))
    }
}
