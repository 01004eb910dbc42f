//! A way to stop a long computation.

use crate::{Error, Result};

/// Roughly the multiplications between two questions.
const WORK_PER_QUESTION: usize = 1 << 16;

/// Asks its owner, many times a second, whether a computation should stop.
///
/// The default one never stops anything.
#[derive(Default)]
pub struct Watch<'a> {
    should_stop: Option<&'a mut dyn FnMut() -> bool>,
    work: usize,
}

impl<'a> Watch<'a> {
    /// Once `should_stop` returns true, the computation ends with [`Error::Stopped`].
    pub fn new(should_stop: &'a mut dyn FnMut() -> bool) -> Self {
        Self { should_stop: Some(should_stop), work: 0 }
    }

    /// Called for each edge in the innermost loops, so the rare part is apart.
    #[inline(always)]
    pub(crate) fn spend(&mut self, work: usize) -> Result<()> {
        self.work += work;
        if self.work >= WORK_PER_QUESTION && self.ask() { Err(Error::Stopped) } else { Ok(()) }
    }

    #[cold]
    fn ask(&mut self) -> bool {
        self.work = 0;
        self.should_stop.as_mut().is_some_and(|should_stop| should_stop())
    }
}
