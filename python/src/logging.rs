//! The engine's log, written to standard error.

use std::fmt;
use std::sync::Once;

use parking_lot::RwLock;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{filter, registry};

/// The level, and whether lines begin with the time. `init` may change both.
static SETTINGS: RwLock<(LevelFilter, bool)> = RwLock::new((LevelFilter::WARN, true));

struct OptionalTime;

impl FormatTime for OptionalTime {
    fn format_time(&self, writer: &mut Writer<'_>) -> fmt::Result {
        if SETTINGS.read().1 {
            SystemTime.format_time(writer)?;
            writer.write_char(' ')?;
        }
        writer.write_str("bluefog")
    }
}

#[pyfunction]
pub fn set_logging(level: &str, show_time: bool) -> PyResult<()> {
    static INSTALL: Once = Once::new();
    let level = level.parse().map_err(|error| PyValueError::new_err(format!("{error}")))?;
    *SETTINGS.write() = (level, show_time);
    INSTALL.call_once(|| {
        let lines =
            tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
        let wanted = filter::filter_fn(|event| {
            // openraft warns of every peer that has gone, which is no fault here.
            let is_raft = event.target().starts_with("openraft");
            (if is_raft { Level::TRACE } else { *event.level() }) <= SETTINGS.read().0
        });
        registry().with(lines.with_timer(OptionalTime).with_filter(wanted)).init();
    });
    // The filter's verdicts are cached.
    tracing::callsite::rebuild_interest_cache();
    Ok(())
}
