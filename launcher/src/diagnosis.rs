//! How an error is shown: what failed, why, and what to try.
//!
//! Each module has its own error type, which implements [`Diagnose`]. A function that combines
//! several modules returns a [`Failure`], into which `?` converts any of those types.

use std::fmt::{self, Display};
use std::io::{self, Write};

use crate::words::counted;

/// One fault can show on every host, or between every two, so only this many are printed.
const MOST_PROBLEMS: usize = 6;

pub trait Diagnose {
    fn diagnose(&self) -> Diagnosis;
}

/// An error as the user sees it.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Diagnosis {
    pub error: String,
    pub cause: Option<String>,
    pub hint: Option<String>,
    /// Never 0. It follows the shell's conventions where there is one.
    #[serde(skip)]
    pub exit_code: u8,
    /// Whether the exit code says all there is to say.
    #[serde(skip)]
    pub is_silent: bool,
}

impl Diagnosis {
    pub fn new(error: impl Display) -> Self {
        Self { error: error.to_string(), exit_code: 1, ..Self::default() }
    }

    pub fn cause(self, cause: impl Display) -> Self {
        Self { cause: Some(cause.to_string()), ..self }
    }

    pub fn hint(self, hint: impl Display) -> Self {
        Self { hint: Some(hint.to_string()), ..self }
    }

    pub fn exit_code(self, code: u8) -> Self {
        Self { exit_code: code.max(1), ..self }
    }
}

impl Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "error: {}", self.error)?;
        self.cause.iter().try_for_each(|cause| writeln!(f, "cause: {cause}"))?;
        self.hint.iter().try_for_each(|hint| writeln!(f, "hint: {hint}"))
    }
}

/// Why bfrun exits with an error: at least one diagnosis. Only the checks give several.
#[derive(Debug)]
pub struct Failure(pub Vec<Diagnosis>);

impl<E: Diagnose> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(vec![error.diagnose()])
    }
}

impl Failure {
    /// Prints to stderr, and returns the exit code. A hint that repeats is printed only once.
    pub fn print(&self) -> u8 {
        let (shown, rest) = self.0.split_at(self.0.len().min(MOST_PROBLEMS));
        let mut text = String::new();
        for (index, diagnosis) in shown.iter().enumerate().filter(|(_, it)| !it.is_silent) {
            let mut diagnosis = diagnosis.clone();
            diagnosis.hint.take_if(|hint| {
                shown.get(index + 1).is_some_and(|next| next.hint.as_ref() == Some(hint))
            });
            text += &diagnosis.to_string();
        }
        if !rest.is_empty() {
            text += &format!("`bfrun doctor` lists {} too\n", counted(rest.len(), "other problem"));
        }
        let _ = io::stderr().write_all(text.as_bytes()); // Without stderr, the code must do.
        self.0[0].exit_code
    }
}

/// A system call has failed.
#[derive(Debug)]
pub struct SystemError {
    action: String,
    source: io::Error,
}

impl Diagnose for SystemError {
    fn diagnose(&self) -> Diagnosis {
        Diagnosis::new(format!("cannot {}", self.action)).cause(&self.source)
    }
}

pub trait Context<T> {
    /// Says what bfrun was doing. `action` completes "cannot ...".
    fn context(self, action: impl Into<String>) -> Result<T, SystemError>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl Into<String>) -> Result<T, SystemError> {
        self.map_err(|source| SystemError { action: action.into(), source: source.into() })
    }
}
