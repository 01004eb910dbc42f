//! Drift correction's two passes on the host. They run without the GIL.

use bluefog_core::Heard;
use pyo3::prelude::*;

use crate::codec::exception;
use crate::memory::View;

/// The trackers and corrections of some parameters, with each one's rows and gradient.
#[pyclass(module = "bluefog._native")]
pub struct Trackers(bluefog_core::Trackers);

#[pymethods]
impl Trackers {
    #[new]
    fn new(
        tracker: &Bound<'_, View>,
        correction: &Bound<'_, View>,
        rows: Vec<usize>,
        gradients: Vec<Option<Bound<'_, View>>>,
    ) -> PyResult<Self> {
        let gradients = rows.into_iter().zip(gradients).map(|(rows, gradient)| {
            PyResult::Ok((rows, gradient.as_ref().map(View::tensor).transpose()?))
        });
        Ok(Self(bluefog_core::Trackers {
            tracker: View::tensor(tracker)?,
            correction: View::tensor(correction)?,
            gradients: gradients.collect::<PyResult<_>>()?,
        }))
    }

    fn track(&mut self, py: Python<'_>, rate: f64, message: &Bound<'_, View>) -> PyResult<()> {
        let mut message = View::tensor(message)?;
        py.detach(|| self.0.track(rate, &mut message)).map_err(exception)
    }

    /// From now on all gradients count as zero.
    fn drop_gradients(&mut self) {
        self.0.gradients.iter_mut().for_each(|gradient| gradient.1 = None);
    }

    fn correct(
        &mut self,
        own: &Bound<'_, View>,
        terms: Vec<(Bound<'_, View>, f64)>,
        resets: bool,
        boost: f64,
        result: &Bound<'_, View>,
    ) -> PyResult<()> {
        let heard = Heard { own: View::tensor(own)?, terms: View::weighted(&terms)?, resets };
        let mut result = View::tensor(result)?;
        own.py().detach(|| self.0.correct(&heard, boost, &mut result)).map_err(exception)
    }
}
